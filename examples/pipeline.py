"""A transformers pipeline, whose model is compiled to int8 in place."""

from transformers import pipeline

import fxlathe

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
classify = pipeline("text-classification", model=NAME, device="cpu")
reviews = ["I loved every minute.", "Dull, and far too long.", "It has its moments, I suppose."]

expected = classify(reviews, batch_size=3)
fxlathe.compile(classify.model, weights="int8")
actual = classify(reviews, batch_size=3)

for review, ours, dense in zip(reviews, actual, expected, strict=True):
    print(f"{ours['label']} {ours['score']:.4f} (dense {dense['score']:.4f})  {review}")
    assert ours["label"] == dense["label"]
    assert abs(ours["score"] - dense["score"]) < 0.01
