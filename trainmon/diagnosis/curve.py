"""Summarizes a noisy series in bounded memory."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import sub
from statistics import median

# Turns the median gap between neighbouring values into the standard error of a median: 1.05 / 0.8.
_MEDIAN_ERROR = 1.31
_BLOCKS = 64
_HEAD = 30
_WINDOW = 60
# Below this share of its scale, a loss is as good as zero, and its own size is no measure.
_SMALLEST_LEVEL = 0.1

SHORT_BLOCK = 3
"""The size of a block of values that are averages already, such as those of a log by the epoch."""


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive points of a curve."""

    first_step: int
    last_step: int
    count: int
    level: float
    """The median of the points. For merged blocks, it is the mean of the parts' levels."""
    error: float
    """The standard error of ``level``."""

    @property
    def noise(self) -> float:
        """The noise of one point: the error times the square root of the number of points."""
        return self.error * math.sqrt(self.count)


def summarize(steps: Sequence[int], values: Sequence[float]) -> Block:
    """Estimates the noise from the gaps between neighbours, so that a trend is not noise."""
    error = _MEDIAN_ERROR * _usual_gap(values) / math.sqrt(len(values))
    return Block(steps[0], steps[-1], len(values), median(values), error)


def jitter(values: Sequence[float]) -> float:
    """The noise of a few values. Neither a trend nor one outlier counts."""
    return 0.6 * _usual_gap([*map(sub, values[1:], values)])


def _usual_gap(values: Sequence[float]) -> float:
    gaps: list[float] = [*map(abs, map(sub, values[1:], values))]
    return median(gaps or [0.0])


def merge(blocks: Sequence[Block]) -> Block:
    count = sum([block.count for block in blocks])
    level = sum([block.level * (block.count / count) for block in blocks])
    error = math.hypot(*[block.error * (block.count / count) for block in blocks])
    return Block(blocks[0].first_step, blocks[-1].last_step, count, level, error)


def is_below(block: Block, other: Block, *, by: float = 0.0, errors: float = 3.0) -> bool:
    """Whether ``block`` is lower than ``other`` by more than ``by`` and the noise."""
    return other.level - block.level > max(by, errors * math.hypot(block.error, other.error))


class Curve:
    """Gathers finite points into blocks. As the history grows, its blocks are merged."""

    def __init__(self, block_size: int = 10) -> None:
        self.block_size = block_size
        self.count = 0
        self.blocks = 0
        self.head: list[float] = []
        """The first 30 values."""
        self.window: list[tuple[int, float]] = []
        """The last 60 points."""
        self.steps: list[int] = []
        self.values: list[float] = []
        """The points of the block that is being filled, or that has just been completed."""
        self.history: list[Block] = []
        self.recent: Block | None = None
        """The last two blocks, merged."""
        self.best: Block | None = None
        """The lowest that ``recent`` has been."""
        self.start = math.nan
        """The level at which the curve began."""
        self.peak = (-math.inf, 0)
        """The highest value, and its step."""
        self.setback = 0.0
        """The most that ``recent`` has been above ``best``, if that was more than noise."""
        self._latest: deque[Block] = deque(maxlen=2)
        self._span = 0

    def extend(self, steps: Sequence[int], values: Sequence[float]) -> Iterator[None]:
        """Adds points, and yields after each block that they complete."""
        at = 0
        while at < len(values):
            if len(self.values) >= self.block_size:
                self.steps, self.values = [], []
            part = slice(at, at + self.block_size - len(self.values))
            added = values[part]
            self.steps += steps[part]
            self.values += added
            self.window += zip(steps[part], added, strict=True)
            del self.window[:-_WINDOW]
            if (top := max(added)) > self.peak[0]:
                self.peak = (top, steps[at + added.index(top)])
            if self.count < _HEAD:
                self.head += added[: _HEAD - self.count]
                self.start = _start(self.head, self.block_size)
            self.count += len(added)
            at += len(added)
            if len(self.values) == self.block_size:
                self._close(summarize(self.steps, self.values))
                yield

    @property
    def level(self) -> float:
        """The present level. For a short curve, it is the median of only the last few points."""
        if self.recent is None or self.count < 100:
            return median(self.values[-1 - self.count // 20 :] or [math.nan])
        return self.recent.level

    @property
    def scale(self) -> float:
        """The size of the start, or the whole fall if that is larger.

        This also works for negative and for tiny losses.
        """
        lowest = self.best.level if self.best else self.level
        return max(abs(self.start), self.start - lowest) or math.inf

    def unit(self, level: float, noise: float, share: float = 1.0) -> float:
        """The unit for changes at ``level``: that ``share`` of it, if the curve is steady there.

        A loss whose noise is as large as its level has a long tail. So the unit grows with the
        noise, up to a whole scale.
        """
        scale = self.scale
        roughness = min(1.0, 2 * noise / abs(level)) ** 2 if level else 1.0
        return min(scale, max(share * max(abs(level), _SMALLEST_LEVEL * scale), roughness * scale))

    @property
    def overshoot(self) -> float:
        """How far the curve has ever been above its first values, in scales."""
        return (self.peak[0] - max(self.start, self.head[0])) / self.scale if self.head else 0.0

    @property
    def hovers_around_zero(self) -> bool:
        """Whether the first three blocks keep changing their sign."""
        values = self.head[: 3 * self.block_size]
        crossings = sum((before < 0) != (after < 0) for before, after in pairwise(values))
        return self.blocks >= 3 and crossings > len(values) / 4

    @property
    def gain(self) -> float:
        """How far the curve is now below its start, in scales."""
        return (self.start - self.level) / self.scale

    def thirds(self) -> tuple[Block, Block]:
        """The middle third and the last third of the history. It needs three blocks."""
        third = len(self.history) // 3
        return merge(self.history[third:-third]), merge(self.history[-third:])

    def _close(self, block: Block) -> None:
        self.blocks += 1
        self._latest.append(block)
        self.recent = merge(self._latest)
        if self.best is None or self.recent.level < self.best.level:
            self.best = self.recent
        elif is_below(self.best, self.recent):
            self.setback = max(self.setback, self.recent.level - self.best.level)
        if self.history and self.history[-1].count < self._span:
            block = merge([self.history.pop(), block])
        self.history.append(block)
        if len(self.history) == _BLOCKS and block.count >= self._span:
            self.history = [merge(self.history[at : at + 2]) for at in range(0, _BLOCKS, 2)]
            self._span = self.history[0].count


def _start(head: list[float], block_size: int) -> float:
    """Estimates the first level. A loss can fall or jump up within its first few steps."""
    level = max(median(head[:3]), median(head[:block_size]))
    later = summarize([0], head[len(head) // 2 :])
    if later.noise > 0.75 * abs(later.level) and later.level < 1000 * abs(level):
        # The curve is so noisy that its first few values say little.
        return max(level, sum(value / len(head) for value in head))
    return min(level, head[0] + abs(head[0]) / 2)
