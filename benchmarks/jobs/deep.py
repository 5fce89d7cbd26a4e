"""Trains a language model with 300 parameter tensors, under a listener that has no server."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from trainmon import StatsListener, StatsUpdateConfiguration

WIDTH, HEADS, CONTEXT, ROWS = 128, 4, 32, 2


class Block(nn.Module):
    """It has twelve parameter tensors, like a block of GPT-2."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.projection(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """Twelve of its parameter tensors are outside the blocks."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.first_norm = nn.LayerNorm(WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 256),
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.first_norm(self.tokens(ids) + self.places(torch.arange(ids.shape[1])))
        return self.head(self.blocks(x))


def train(tool: str, folder: Path, *, blocks: int, steps: int) -> dict[str, int]:
    """Learns the bytes of the manual. The journal stays in ``folder``."""
    # Frequent heartbeats give enough system figures to draw from.
    os.environ.update(TRAINMON_DIR=str(folder), TRAINMON_HEARTBEAT="0.5")
    torch.manual_seed(0)
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    text = torch.tensor(list(b"".join(page.read_bytes() for page in pages)))
    model = Model(blocks)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    updates = StatsUpdateConfiguration(reporting_frequency=10)
    with StatsListener(model, optimizer, run_id=folder.name, updates=updates) as listener:
        for _ in range(steps):
            starts = torch.randint(len(text) - CONTEXT - 1, (ROWS, 1))
            ids = text[starts + torch.arange(CONTEXT + 1)]
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            listener.step(loss)
        listener.flush(1)
    return {"tensors": len(list(model.parameters()))}
