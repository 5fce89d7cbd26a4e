"""The models that the checks train."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

HEAD = 64


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[object]:
    """With None, it leaves autocast as it is."""
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


class Net(nn.Module):
    """A small classifier, with buffers, an in-place op and dropout."""

    def __init__(self, *, softmax: bool = False) -> None:
        """A ``softmax`` at the end is a bug, because the loss expects logits."""
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 3, bias=False)
        self.norm, self.act = nn.BatchNorm1d(4), nn.ReLU(True)
        self.wide, self.drop, self.last = nn.Linear(24, 200), nn.Dropout(0.1), nn.Linear(200, 3)
        self.softmax = softmax

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.norm(self.conv(x))).flatten(1)
        logits: Tensor = self.last(self.drop(self.wide(x).tanh()))
        return logits.softmax(1) if self.softmax else logits

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor]:
        x = torch.randn(32, 2, 8, device=device)
        return x, x[:, 0, :3].argmax(1)


class Shape(NamedTuple):
    vocabulary: int
    context: int
    width: int
    layers: int


GPT2, MINIATURE = Shape(50_257, 1024, 768, 12), Shape(96, 16, 128, 2)


class Mixture(nn.Module):
    """Every expert computes every token, so that no shape depends on the data."""

    def __init__(self, width: int, experts: int = 4) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.Parameter(torch.randn(experts, width, width) / width)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        weights = scores * (scores == scores.topk(1).values)
        return torch.einsum("bte,bti,eio->bto", weights, x, self.experts)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed: nn.Module = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = split_heads(self.attend(x))
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


def split_heads(projected: Tensor) -> Tensor:
    """Queries, keys and values, each by row, head and position."""
    return torch.unflatten(projected, 2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)


class Gpt(nn.Module):
    def __init__(
        self, shape: Shape = MINIATURE, autocast: torch.dtype | None = None, *, mixed: bool = False
    ) -> None:
        """With ``mixed``, the first block has a mixture of experts."""
        super().__init__()
        self.shape, self.autocast = shape, autocast
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.places = nn.Parameter(torch.zeros(shape.context, shape.width))
        blocks = [Block(shape.width) for _ in range(shape.layers)]
        if mixed:
            blocks[0].feed = Mixture(shape.width)
        self.blocks, self.norm = nn.Sequential(*blocks), nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        with autocast_to(self.autocast, tokens.device):
            logits: Tensor = self.head(self.norm(self.blocks(self.tokens(tokens) + self.places)))
        return logits

    def batch(self, device: torch.device, rows: int = 4) -> tuple[Tensor, Tensor]:
        text = torch.randint(self.shape.vocabulary, (rows, self.shape.context + 1), device=device)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()
