"""What the diagnosis needs to know beyond scalars and tensor statistics."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, JsonValue

from trainmon.reports.base import Count, Document, Model, Name, Number, Path, Text

Share = Annotated[float, Field(ge=0, le=1)]

_NON_FINITE = ("NaN", "Infinity", "-Infinity")


class Units(Model):
    """One activation function: a module, or a call such as ``F.relu``."""

    layer: Path
    """Its module. For a call, or a module that is used in several places, the layer before it."""
    function: Name
    count: Count
    """The number of units or channels."""
    dead: Share | None = None
    """The share of units that no example of the last few samples switched on."""
    saturated: Share | None = None
    """The share of outputs on the flat ends of a bounded function."""


class ObservationsReport(Document):
    """Facts about one iteration. A field is null if it was not observed."""

    thinnable: ClassVar[bool] = True

    type: Literal["observations"] = "observations"
    units: list[Units] | None = None
    """In forward order. Bounded functions at the output, and gates, are left out."""
    input_rms: Number | None = None
    """The RMS of the model's first floating-point input."""
    input_range: Number | None = None
    """The largest difference in any one feature between two rows of that input."""
    output_gradient: Number | None = None
    """The L2 norm of the gradient at the model's output, times the root of the number of rows.
    It has the loss's units, but the model has not amplified it yet."""
    eval_mode: list[Path] | None = None
    """Modules that should behave differently in training, and were in eval mode for it."""
    outside_optimizer: list[Name] | None = None
    """Parameters that get gradients, and are in no watched optimizer."""
    without_gradient: list[Name] | None = None
    """Parameters that an optimizer holds and that require a gradient, but have never had one."""
    stale_gradients: list[Name] | None = None
    """Parameters whose gradient from the last update was still there for this one."""
    double_softmax: list[Path] | None = None
    """Layers whose probabilities go into a function that expects logits. Only older trainers send
    it: it is now part of the audit ``logits``."""
    moving_objective: Text | None = None
    """Why the loss need not fall as the model improves, as in a GAN or a policy gradient."""
    memory: dict[Name, Count] = Field(default_factory=dict)
    """The bytes that the process holds: resident memory under ``cpu``, and tensors by device."""


def _with_floats(value: JsonValue) -> JsonValue:
    """JSON has no NaN or infinity, so they travel as strings. This turns them back into floats."""
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is float else _with_floats(item) for item in value]
    return float(value) if isinstance(value, str) and value in _NON_FINITE else value


class AuditReport(Document):
    """What the audits measured in one audited iteration."""

    thinnable: ClassVar[bool] = True

    type: Literal["audit"] = "audit"
    results: dict[Name, Annotated[JsonValue, AfterValidator(_with_floats)]]
    """By the name of a built-in observation, or by the code of a rule with its own ``audit``."""
    unsupported: dict[Name, Text] = Field(default_factory=dict)
    """The observations that this set-up cannot make in full, each with the reason."""
