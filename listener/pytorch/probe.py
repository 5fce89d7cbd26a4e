"""The events of a PyTorch training loop, for the parts of the adapter that watch it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from trainmon.diagnosis import DiagnosisConfiguration, RuleSet
from trainmon.listener.base.channel import Channel
from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.pytorch.private import dynamo
from trainmon.listener.pytorch.private.layout import Layout
from trainmon.listener.stats.vital_signs import Reading
from trainmon.reports.executor import ExecutorConfiguration
from trainmon.reports.stats import Shard

UNTIL_SAMPLED = math.inf
"""A rest that lasts until the next sampled iteration."""
NO_REST = -math.inf
"""The probe needs every event, and is not asked again before the next sampled iteration."""
COMPILED = "compiled code cannot be looked into"
"""A reason for ``Context.unsupported``."""


@dataclass
class Context:
    """What is being watched. The adapter keeps it current."""

    channel: Channel
    updates: StatsUpdateConfiguration
    executor: ExecutorConfiguration
    diagnosis: DiagnosisConfiguration
    rules: RuleSet
    models: Mapping[str, nn.Module]
    """As given, wrappers and all. A single one has the key ``""``."""
    optimizers: Mapping[str, Optimizer]
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """Every module by its reported name, without wrappers."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """Every parameter that holds data, by its reported name; a tied one under its first."""
    shards: dict[str, Shard | bool] = field(default_factory=dict)
    """In a sharded model; see ``Sample.shards``."""
    layout: Layout | None = None
    """Set under DeepSpeed and FSDP1. The values and gradients of ``parameters`` must then not be
    read, and the model must not be run again. An ``Update`` holds flat views of this rank's pieces,
    which are emptied after it. One step may be several updates, each with some of the pieces."""
    sampling: bool = False
    """Whether tensors are sampled in this iteration. What probes spend then counts against the
    sampling budget, so a more expensive probe makes samples rarer and not the run slower."""
    auditing: bool = False
    """Whether this iteration is audited: probes may look at the batch, the loss and the optimizer.
    A validation pass can turn it on in the middle of an iteration. Audits are charged to the
    same budget as samples."""
    light: bool = False
    """Whether this iteration is light: an ``Update`` has no norms, and no phase is timed."""
    look_gap: int = 0
    """The budget's: 0 if it allows looks that it has not planned, or else the gap between them."""
    armed: set[str] = field(default_factory=set)
    """The keys of the optimizers whose next step is to be sampled. Each keeps its own turn, since
    a GAN's two may never step in the same iteration."""
    iteration: int = 0
    """How many iterations have ended."""
    backward_passes: int = 0
    """How often a gradient has reached an output since the last update."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """Observations that this set-up cannot make in full, each with the reason. The rules that
    observe one are listed as not checked."""
    unclipped: dict[str, tuple[str, float]] = field(default_factory=dict)
    """By optimizer: a metric's name and the gradient norm after the last backward pass. They are
    recorded if the optimizer steps."""
    rescaled: dict[str, float] = field(default_factory=dict)
    """The optimizers whose gradients the loop multiplies before it clips them, each with the limit.
    An audit finds them."""
    vital_signs: list[Reading] = field(default_factory=list)
    """What probes and audits have measured in this iteration. It joins the iteration's sample."""
    on_loss: Callable[[Any], None] | None = None
    """Gets each ``Call`` of one of torch's loss functions that the audits see."""
    keep_detail: Callable[[], None] = lambda: None
    """Says that something has gone wrong, so that the next iterations are not light."""
    compiled_calls: int = 0
    """How often the training thread had entered compiled code when this iteration began."""

    @property
    def hunts_nans(self) -> bool:
        """Whether the user has asked for all that can be found out about a bad step."""
        executor = self.executor
        panics = executor.panic_on_nan or executor.panic_on_infinity
        return bool(panics or executor.reproduction_dir is not None or executor.replay == "on")

    @property
    def ran_compiled(self) -> bool:
        """Whether compiled code has run in this iteration. No hook or function mode has seen it."""
        return dynamo.thread.calls != self.compiled_calls


@dataclass(slots=True)
class Forward:
    """A training forward pass: an outermost call with gradients on, and no recomputation.

    Its arguments are let go of after ``forward_ended``.
    """

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: bool
    """The module is a ``torch.compile`` wrapper, so hooks inside it do not run."""
    ran_compiled: bool = False
    """Whether any compiled code ran in this pass. It is known when the pass has ended. Hooks and
    function modes have seen nothing of that code."""


@dataclass(slots=True)
class Update:
    """An optimizer step whose gradients are ready, and whose weights have not yet changed."""

    key: str
    optimizer: Optimizer
    names: list[str]
    """The optimizer's parameters that have a gradient, in the model's order."""
    parameters: list[Tensor]
    norms: list[float] | Tensor | None
    """Their unscaled gradient norms: a tensor if they are on a device, None if not taken."""
    scale: Tensor | None
    """What ``.grad`` is still multiplied by: a fused optimizer unscales it itself."""
    found_inf: Tensor | None
    """Non-zero if a GradScaler has told a fused optimizer to skip this step. On the CPU such a
    step raises no event at all."""
    sampled: bool
    witnesses: tuple[list[str], Tensor] | None = None
    """In a light iteration on a device, the names and norms of a few gradients. On the host, such
    an iteration gets all ``norms`` if one of these is not finite."""


class Probe:
    """Override the events that you need; the others cost nothing.

    Events run inside the listener's guard, hidden from the user's dispatch modes,
    and must leave tensors, graphs and random generators as they were. Raise ``Stop`` for a stop
    that the user asked for. Forward passes that a probe runs itself raise no events.
    """

    audits: ClassVar[bool] = False
    """Whether an audited iteration wakes this probe. It misses ``iteration_started`` when the
    audit begins with a validation pass, so it should read ``context.auditing`` in each event."""
    in_light_iterations: ClassVar[bool] = True
    """False for a probe whose work a light iteration does without."""
    needs_norms: ClassVar[bool] = False
    """No iteration is light while such a probe is awake."""

    def rest(self) -> float:
        """Returns for how many iterations the probe needs no events, counting the next one.

        It is asked again after that. A sampled iteration wakes every probe, and so do ``failed``
        and ``close``. With cold CPU caches, even a call that does nothing is worth saving.
        """
        return 0

    def iteration_started(self) -> None:
        """Called at the end of the listener's constructor, and of each ``listener.step``."""

    def forward_started(self, forward: Forward) -> None:
        """Once per micro-batch."""

    def activation(self, name: str, module: nn.Module, output: Tensor) -> None:
        """A recorded module's first floating-point output, in a sampled iteration.

        Gradients are off, but it still has its graph. Reduce it at once and do not keep it: an
        in-place op may overwrite it next.
        """

    def forward_ended(self, forward: Forward, output: Any) -> None:
        """``output`` still has its graph, and is None if the forward pass raised."""

    def extra_pass_started(self, forward: Forward) -> None:
        """With ``compiled_activations``, an uncompiled pass without gradients is about to run,
        before the real one. It runs inside an event, so hooks from ``Events.wrap`` stay silent."""

    def extra_pass_ended(self, forward: Forward) -> None:
        """It also comes if that pass has raised."""

    def validation_started(self, forward: Forward) -> None:
        """An outermost call without gradients, or in eval mode. It may also be a teacher's."""

    def validation_ended(self, forward: Forward, output: Any) -> None:
        """``output`` is None if the call raised."""

    def backward_started(self, forward: Forward, index: int, gradient: Tensor) -> None:
        """The gradient has reached the ``index``-th tensor that requires one in the flattened
        output. At a backward pass's first such event, ``.grad`` is still as the user left it."""

    def backward_ended(self) -> None:
        """All gradients of that backward pass are in place."""

    def before_update(self, update: Update) -> None:
        """With a closure, this comes after its first call."""

    def after_update(self, update: Update) -> None:
        """The weights have changed."""

    def iteration_ended(self, loss: object) -> None:
        """In ``listener.step``, with the loss as the user passed it."""

    def failed(self, error: BaseException) -> None:
        """Training has died of ``error``. ``close`` follows."""

    def close(self) -> None:
        """Removes whatever the probe has attached."""


EVENTS = [n for n, value in vars(Probe).items() if callable(value) and n != "rest"]
