"""A SentenceTransformer, compressed once and then loaded from its checkpoint.

Needs `pip install sentence-transformers`.
"""

import tempfile

from sentence_transformers import SentenceTransformer

import fxlathe

sentences = [
    "A lathe spins a piece of wood against a cutting tool.",
    "Shares fell on Monday, after the bank raised its rates.",
    "Woodturners make bowls.",
    "The stock market had a bad day.",
]
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
expected = model.encode(sentences)

with tempfile.TemporaryDirectory() as folder:
    fxlathe.save(fxlathe.compress(model), folder)
    model = fxlathe.compile(fxlathe.load(folder))
    actual = model.encode(sentences)

nearest = model.similarity(actual, actual).fill_diagonal_(-1).argmax(1)
for sentence, index in zip(sentences, nearest, strict=True):
    print(f"{sentence}\n    is nearest to: {sentences[index]}")
cosine = model.similarity_pairwise(actual, expected).min()
print(f"lowest cosine to the dense embedding: {cosine:.4f}")
assert cosine > 0.999
