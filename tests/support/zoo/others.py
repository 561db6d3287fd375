"""The zoo's models that do not come from transformers."""

import torch
import torch.nn.functional as F
from torch import nn


def timm_vit():
    import timm  # Optional: it needs a torchvision that was built for the installed torch.

    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 4}
    return timm.create_model("vit_tiny_patch16_224", num_classes=40, **sizes)


def transformer():
    return nn.Transformer(64, 4, 1, 1, dim_feedforward=128, batch_first=True)


class Gpt(nn.Module):
    """One block, with attention written out, a bare matrix, and a head tied by hand."""

    def __init__(self, vocabulary, width=64, heads=4, context=16):
        super().__init__()
        self.heads = heads
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Parameter(torch.zeros(width, width))
        self.ffn = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.register_buffer("visible", torch.ones(context, context).tril(), persistent=False)

    def attend(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / k.shape[-1] ** 0.5
        scores = scores.masked_fill(self.visible[:length, :length] == 0, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width) @ self.mix

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        x = x + self.attend(self.norms[0](x))
        x = x + self.ffn(self.norms[1](x))
        return F.linear(self.norms[2](x), self.tokens.weight)
