"""A vision transformer in int8, with one line and no import of fxlathe.

Needs `pip install pillow scikit-learn`; the two photographs come with the latter.
"""

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModelForImageClassification

NAME = "google/vit-base-patch16-224"
model = AutoModelForImageClassification.from_pretrained(NAME)
inputs = AutoImageProcessor.from_pretrained(NAME)(load_sample_images().images, return_tensors="pt")

with torch.no_grad():
    expected = model(**inputs).logits
    model.compile(backend="fxlathe", options={"weights": "int8"})
    actual = model(**inputs).logits

for logits in actual:
    print(model.config.id2label[int(logits.argmax())])
error = (actual - expected).norm() / expected.norm()
print(f"the logits are within {error:.1%} of the dense model's")
assert torch.equal(actual.argmax(1), expected.argmax(1))
assert error < 0.03
