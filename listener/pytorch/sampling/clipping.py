"""Finds the gradient norm before clipping, which the optimizer never sees."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch.private.core import version_of
from trainmon.listener.pytorch.private.scaling import scale_of, stepping_scaler
from trainmon.listener.pytorch.probe import NO_REST, UNTIL_SAMPLED, Context, Probe, Update
from trainmon.listener.tensors.measure import fetch, fetch_norms, gradient_norms, on_host
from trainmon.reports import metrics
from trainmon.reports.metrics import CLIPPED

# Norms that differ by exactly a power of two, from this one up, differ by a loss scale.
_LEAST_SCALE = 64
# An attempt's first updates are all compared, if they come within this many iterations.
_FIRST_UPDATES, _PATIENCE = 3, 128

_gradient, _parameters_of = attrgetter("grad"), itemgetter("params")


@dataclass(slots=True)
class _Loop:
    """What the loop does to one optimizer's gradients between the backward pass and the step."""

    metric: str
    updates: int = 0
    scaler: GradScaler | None = None
    norms: list[float] | Tensor | None = None
    """Those after the last backward pass."""
    version: int = 0
    """The sum of the gradients' version counters then."""
    edits: bool = False
    """It changes them in place. Clipping does that even when they are within the limit."""
    shrinks: bool = False
    divisor: float = 1.0
    """A constant by which it divides them, such as the number of accumulated batches."""
    is_plain: bool = False
    """It clips on the host and does nothing else, so an ordinary step needs no comparison."""
    last: tuple[float, float] = (math.nan, math.nan)
    """The last update's norm, and the factor by which that had shrunk."""

    def unclipped(self, before: float, after: float, limit: float | None) -> float | None:
        """Returns None unless the loop clips. ``limit`` is from ``Context.rescaled``."""
        factor = before / after if after else math.nan
        (last_after, last_factor), self.last = self.last, (after, factor)
        # Clipping keeps the result constant, and a division keeps the factor constant.
        constant = math.isclose(factor, last_factor, rel_tol=1e-4)
        if (constant and not math.isclose(after, last_after, rel_tol=1e-3)) or (
            _LEAST_SCALE <= factor < math.inf and abs(math.remainder(math.log2(factor), 1)) < 1e-7
        ):
            self.divisor = factor if factor > CLIPPED else 1.0
        if limit is not None and (after * CLIPPED < limit or self.divisor == 1):
            return after if after * CLIPPED < limit else None
        self.shrinks |= factor > self.divisor * CLIPPED
        clips = self.shrinks or (self.edits and self.divisor == 1)
        return max(after, before / self.divisor) if clips else None


def make_probes(context: Context, iteration: Iteration) -> list[Probe]:
    if not context.updates.gradient_norm:
        return []
    name = metrics.UNCLIPPED_GRADIENT_NORM
    loops = {key: _Loop(f"{name}/{key}" if key else name) for key in context.optimizers}
    return [NormReader(context, loops), ClippingWatcher(context, loops, iteration)]


def _first_rest(context: Context, loops: dict[str, _Loop]) -> float:
    waits = any(each.updates < _FIRST_UPDATES for each in loops.values())
    return 0 if waits and context.iteration < _PATIENCE else UNTIL_SAMPLED


class NormReader(Probe):
    """Reads the norms after each backward pass.

    That costs a second pass over the gradients. So it is done in every step only once a loop has
    been seen to clip, and otherwise in the first steps and in sampled ones.
    """

    in_light_iterations = False

    def __init__(self, context: Context, loops: dict[str, _Loop]) -> None:
        self._context, self._loops = context, loops

    def rest(self) -> float:
        clips = any(each.edits or each.shrinks for each in self._loops.values())
        return NO_REST if clips else _first_rest(self._context, self._loops)

    def backward_ended(self) -> None:
        context = self._context
        for key, loop in () if context.layout else self._loops.items():
            held = chain.from_iterable(map(_parameters_of, context.optimizers[key].param_groups))
            gradients = list(map(_gradient, held))
            gradients = list(compress(gradients, map(is_not, gradients, repeat(None))))
            norms = loop.norms = gradient_norms(gradients) if gradients else None
            if not loop.edits:
                loop.version = sum(map(version_of, gradients))
            if loop.is_plain and type(norms) is list:
                scale = scale_of(loop.scaler) if loop.scaler else None
                divisor = 1.0 if scale is None else scale.item() or math.nan
                context.unclipped[key] = loop.metric, math.hypot(*norms) / divisor


class ClippingWatcher(Probe):
    """Compares the norm after the backward pass with that at the update."""

    in_light_iterations = False

    def __init__(self, context: Context, loops: dict[str, _Loop], iteration: Iteration) -> None:
        self._context, self._loops, self._iteration = context, loops, iteration

    def rest(self) -> float:
        if any((each.edits or each.shrinks) and not each.is_plain for each in self._loops.values()):
            return NO_REST
        return _first_rest(self._context, self._loops)

    def before_update(self, update: Update) -> None:
        loop = self._loops[update.key]
        before, after, loop.norms = loop.norms, update.norms, None
        loop.updates += 1
        if before is None or after is None or not update.names:
            return
        if not loop.edits:
            loop.edits = loop.version != sum(map(version_of, map(_gradient, update.parameters)))
        if update.sampled or loop.updates <= _FIRST_UPDATES:
            loop.scaler = stepping_scaler()
        scale = scale_of(loop.scaler) if loop.scaler else None
        limit = self._context.rescaled.get(update.key)
        if type(before) is list and type(after) is list and (scale is None or on_host(scale)):
            unscaled = math.hypot(*before) / (1.0 if scale is None else scale.item() or math.nan)
            norm = loop.unclipped(unscaled, math.hypot(*after), limit)
            self._iteration.values.pop(loop.metric, None)
            if norm is not None:
                self._iteration.values[loop.metric] = norm
            loop.is_plain = norm is not None and limit is None and loop.divisor == 1
        else:
            loop.is_plain = False
            later = _later(loop, [before, after], scale, update.found_inf, limit)
            self._context.channel.record(loop.metric, later)


def _later(
    loop: _Loop,
    norms: list[list[float] | Tensor],
    scale: Tensor | None,
    found_inf: Tensor | None,
    limit: float | None,
) -> Deferred[float | None]:
    """For norms on a device. The writer thread reads these values in the order of their steps."""
    before, after = map(fetch_norms, norms)
    factor = Deferred.of(1.0) if scale is None else fetch(scale).then(lambda copy: copy.item())
    skipped = Deferred.of(False) if found_inf is None else fetch(found_inf).then(lambda f: f.any())

    @cache  # The spike recorder reads it too, and ``unclipped`` must see each step once.
    def read() -> float | None:
        if skipped() or not factor():
            return None
        return loop.unclipped(math.hypot(*before()) / factor(), math.hypot(*after()), limit)

    return Deferred(read, [before, after, factor, skipped])
