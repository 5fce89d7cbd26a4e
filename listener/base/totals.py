"""Counters that the listener's threads keep, and that heartbeats report."""

from dataclasses import dataclass, field


@dataclass
class Totals:
    steps: int = 0
    examples: int | None = None
    total_steps: int | None = None
    """How many steps the whole training has, if the user or the framework has said so."""
    first_step: int = 0
    """The number of the first of them."""
    listener_time: float = 0.0
    """Seconds that the training thread has spent in the listener."""
    background_time: dict[str, float] = field(default_factory=dict)
    """CPU seconds of each background thread."""
    device_time: float = 0.0
    """Seconds that an accelerator has spent on samples."""
    detail_gap: int = 1
    """One iteration in this many has gradient norms and phase times."""
    on_mps: bool = False
    """Whether the model is on Apple's GPU. Asking torch instead would start Metal."""

    @property
    def background(self) -> float:
        return sum(self.background_time.copy().values())

    @property
    def cost(self) -> float:
        return self.listener_time + self.background + self.device_time
