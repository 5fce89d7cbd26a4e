"""What the listener collects."""

from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeInt,
    PositiveInt,
    field_validator,
)

from trainmon.reports import limits
from trainmon.reports.statistics import EXTRA, RESERVED, Statistic

BUDGET = 0.01


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StatsInitializationConfiguration(_Frozen):
    """Switches the parts of the initialization report."""

    software: bool = True
    hardware: bool = True
    model: bool = True
    code: bool = True
    """The entry script and your own modules. Their text reaches the server."""
    packages: bool = True
    seeds: bool = True
    """Also the flags that decide determinism."""
    batch: bool = True
    """The shapes of the first batch."""
    scheduler: bool = True
    checkpoints: bool = True
    """The paths that were saved and loaded."""
    fingerprints: bool = True
    """Of the weights, batch, loss, gradients and updates, at a few steps."""


class StatsUpdateConfiguration(_Frozen):
    """Sets how often tensors are sampled, which ones, and what a ``StatsReport`` holds."""

    budget: float = Field(default=BUDGET, gt=0, le=1)
    """The share of the run's time that the listener may take, in all its threads. Samples, audits
    and the per-step figures of short steps become rarer to stay within it. Your values never do."""
    reporting_frequency: PositiveInt | None = None
    """Sample tensors in iterations 0, N, 2N and so on, whatever that costs. By default N is 10,
    and doubles as the budget needs, and as the samples fill the disk."""
    histogram_bins: int = Field(default=32, ge=1, le=512)
    include: tuple[str, ...] = ("*",)
    """Globs of the layers and parameters to sample. A layer's name takes in all that is in it."""
    exclude: tuple[str, ...] = ()
    parameters: bool = True
    gradients: bool = True
    updates: bool = True
    activations: bool = True
    histograms: bool = True
    learning_rates: bool = True
    gradient_norm: bool = True
    timing: bool = True
    system: bool = True
    """Memory, CPU, disk and network."""
    garbage_collection: bool = True
    performance: bool = True
    """Steps, examples, tokens and FLOPs, and the listener's own cost."""
    peak_flops: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The FLOPs a second that this worker's device can do. By default it is looked up by name."""
    flops_per_token: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What a token costs this worker, forward and backward. By default it is counted."""
    diagnosis: bool = True
    graph: bool = True
    """Capture the layer graph, in the second training forward pass."""
    compiled_activations: bool = False
    """Measure a compiled model's activations in an extra forward pass on sampled steps."""
    feature_maps: tuple[str, ...] = ()
    """Globs of convolutions whose feature maps are kept on sampled steps."""
    console: bool = False
    """Keep what the process writes to standard output and error."""
    update_memory: NonNegativeInt = 256 << 20
    """Bytes that copies of the weights may take. Past it, updates are estimated from a sample."""
    statistics: tuple[InstanceOf[Statistic], ...] = Field(default=(), exclude=True)
    """Your own per-layer statistics, which are computed in addition to trainmon's."""

    @field_validator("statistics")
    @classmethod
    def _check_statistics(cls, statistics: tuple[Statistic, ...]) -> tuple[Statistic, ...]:
        if len(statistics) > (most := limits.STATISTICS - len(EXTRA)):
            raise ValueError(f"at most {most} statistics can be added")
        taken = {*RESERVED, *(each.name for each in EXTRA)}
        for each in statistics:
            if each.name in taken:
                raise ValueError(f"the name {each.name!r} is already in use")
            if not callable(each.compute):
                raise ValueError(f"the statistic {each.name!r} needs a `compute` function")
            taken.add(each.name)
        return statistics

    def selects(self, name: str) -> bool:
        """Whether the layer or parameter ``name`` is included and not excluded."""
        return matches(name, self.include) and not matches(name, self.exclude)


class SpikeConfiguration(_Frozen):
    """Sets what is kept of a step whose loss or gradient norm is far above its level."""

    enabled: bool = True
    tokenizer: Any = Field(default=None, exclude=True)
    """An object with ``decode``, or a function, that turns a list of token ids into text. With it,
    the text of the worst examples is sent to the server."""
    images: bool = False
    """Send the images of the worst examples to the server."""
    directory: Path | None = None
    """Where the batches are saved, in a folder for each run. By default ``TRAINMON_DIR/spikes``."""
    disk_limit: NonNegativeInt = 256 << 20
    """Bytes that a run's batches may take there. The oldest go first. With 0, none is saved."""

    @field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, tokenizer: Any) -> Any:
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", tokenizer)):
            raise ValueError("it must have a `decode` method, or be a function")
        return tokenizer


@lru_cache(maxsize=1 << 14)
def matches(name: str, globs: tuple[str, ...], *, within: bool = True) -> bool:
    """Whether a glob matches ``name``, or with ``within``, a module that ``name`` lies in."""
    return any(fnmatchcase(name, g) or (within and fnmatchcase(name, f"{g}.*")) for g in globs)
