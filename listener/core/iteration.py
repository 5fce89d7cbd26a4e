"""The state of the current iteration, which the adapter fills and the step recorder takes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.base.rows import Row


@dataclass(slots=True)
class TokenCount:
    """The tokens that an iteration's training passes have taken."""

    padded: int = 0
    real: float = 0
    """Those that are no padding. ``on_device`` has more of them."""
    on_device: list[Deferred[float]] = field(default_factory=list)
    knows_padding: bool = False
    flops: float = 0.0
    """What they cost, or 0 if that is unknown."""
    peak_flops: float | None = None


@dataclass(slots=True)
class Iteration:
    """One object serves the whole session. Hooks write to it directly, which saves a call."""

    values: Row = field(default_factory=dict)
    """The listener's own scalars. ``Channel.record`` adds values that are not yet floats."""
    training: bool = False
    """Whether the training forward pass has begun."""
    examples: int | None = None
    """How many examples the adapter has counted."""
    tokens: TokenCount | None = None
    final_step: int | None = None
    """The step, for as long as ``listener.step`` is running."""
    loss: object = None
    """Likewise the loss, as it has been read."""
    light: bool = False
    """The adapter takes no gradient norms and no phase times."""
    rates: Row = field(default_factory=dict)
    """The learning rates of the iterations that ``pass_on`` ends."""
    pass_on: Callable[[object, int], float | None] | None = None
    """If set, it takes the loss and the step, ends this light iteration and begins another. It
    returns the loss as a number, or else None, and then it has done nothing."""

    def reset(self) -> None:
        self.values, self.training, self.examples, self.final_step = {}, False, None, None
        self.tokens = None
