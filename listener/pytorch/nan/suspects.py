"""What can be blamed without running anything: the batch, the weights, the loss function."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from trainmon.listener.pytorch.containers import named_tensors
from trainmon.listener.pytorch.naming import named_parameters, unwrap
from trainmon.listener.pytorch.nan import values
from trainmon.listener.pytorch.nan.passes import Pass
from trainmon.listener.pytorch.probe import Update
from trainmon.listener.tensors.measure import fetch_norms, gradient_norms, holds_data
from trainmon.reports.incidents import Operand, Origin

MAX_INPUTS = 64


def inputs(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """A call's tensors, by the names that ``forward`` gives them."""
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    named = {names[i] if i < len(names) else f"args[{i}]": arg for i, arg in enumerate(args)}
    return named_tensors({**named, **kwargs})


def tainted(
    source: Literal["input", "weights"], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor, Origin]]:
    for name, tensor in tensors.items():
        if values.is_tainted(tensor):
            origin = Origin(
                source=source,
                value=values.level(tensor).word,
                phase="forward",
                module=values.storable(name.rpartition(".")[0]) if source == "weights" else None,
                operands=[values.operand(name, tensor)],
            )
            yield tensor, origin


def batch(kept: Pass) -> dict[str, Tensor]:
    """The inputs of a pass, unless they have been overwritten."""
    return {} if kept.overwritten() else inputs(unwrap(kept.module), kept.args, kept.kwargs)


def describe_batch(kept: Pass | None) -> list[Operand]:
    found = list(batch(kept).items()) if kept else []
    return [values.operand(*item) for item in found[:MAX_INPUTS]]


def first_tainted_weight(models: Mapping[str, nn.Module]) -> Origin | None:
    # As they are now: FSDP swaps parameters, and frees the memory of those that it takes out.
    named = (item for key, model in models.items() for item in named_parameters(model, key))
    weights = {name: weight for name, weight in named if holds_data(weight)}
    return next((origin for _, origin in tainted("weights", weights)), None)


def ruined_by_gradients(update: Update) -> dict[str, float]:
    """The norms of the parameters that are not finite, by name. If the optimizer's averages of a
    parameter's gradients are finite, something else has ruined it, and it is left out."""
    found = {}
    for name, parameter in zip(update.names, update.parameters, strict=True):
        if values.is_tainted(parameter):
            state = update.optimizer.state.get(parameter, {}).values()
            averages = [each for each in state if isinstance(each, Tensor) and each.ndim]
            if not averages or any(map(values.is_tainted, averages)):
                found[name] = fetch_norms(gradient_norms([parameter.detach()]))()[0]
    return found


def first_tainted_input(passes: Sequence[Pass]) -> tuple[Origin | None, Pass | None]:
    for kept in passes:
        # An input that needs a gradient is another model's output, and no part of the batch.
        data = {name: tensor for name, tensor in batch(kept).items() if not tensor.requires_grad}
        for _, origin in tainted("input", data):
            return origin, kept
    return None, None
