"""What is kept of each forward pass until its gradients have been used.

This runs in every step, with cold CPU caches, where a Python call costs a microsecond or more. So
the usual case, one pass of plain tensors a step, makes few calls.
"""

import operator
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainmon.listener.pytorch.nan.inputs import Holdings, Keeper, Weigher, holdings_of, is_dense
from trainmon.listener.pytorch.private.core import version_of
from trainmon.listener.pytorch.private.tracing import any_autocast, is_view, sparse_values
from trainmon.listener.pytorch.probe import Forward

MAX_PASSES = 256
INPUT_BYTES = 256 << 20
"""The most memory that the inputs of all passes keep alive. Past this, the oldest are dropped."""
GRADIENT_BYTES = 64 << 20
"""Past this, only the extremes of an output's gradient are kept: logits can take gigabytes."""
OUTPUT_ELEMENTS = 16_384

CPU = torch.device("cpu")
"""Passes name the host by this very object, since comparing devices is slow."""
_NOTHING: Mapping[Any, Any] = {}
_host_rng_state = torch.default_generator.get_state


def excerpt(output: Tensor) -> Tensor:
    """Returns a small output as it is, and the end of a large one."""
    while output.numel() > OUTPUT_ELEMENTS:
        output = output[-1] if output.ndim > 1 else output[-OUTPUT_ELEMENTS:]
    return output


def rng_states(device: torch.device) -> dict[torch.device, Tensor]:
    states = {CPU: _host_rng_state()}
    if device is not CPU:
        states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device is CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


class Pass:
    """One micro-batch through one model. It holds no graph."""

    device: torch.device | None = None
    """None where no replay could follow; then only the inputs are kept."""
    rng: Mapping[torch.device, Tensor] = _NOTHING
    autocast: Mapping[str, torch.dtype] = _NOTHING
    """By the type of device on which it was on."""
    output_is_whole = False
    gradients: Mapping[int, Tensor] = _NOTHING
    """By the output's index."""
    gradient_bytes = 0
    abridged: tuple[int, ...] = ()
    """The gradients of which only the extremes were kept."""
    backpropagated = False
    output_unseen = False
    """It ran in a light iteration, which kept neither its output nor the gradient of that."""
    carried = False
    """It belongs to an earlier iteration, whose gradients may still be accumulating."""
    holdings: Holdings | None = None
    """What its inputs keep alive. A pass is measured only once another is alive beside it."""
    compacted = False
    losses: Any = None
    """What the spike recorder has read of its examples' losses."""
    follows_dropped = False
    """Earlier passes of its step were dropped to save memory."""
    _output: tuple[Tensor, int] | None = None
    _plain = True
    _lost = False

    def __init__(self, forward: Forward, device: torch.device | None, copy: bool) -> None:
        self.name: str = forward.name
        self.module: nn.Module = forward.module
        self.identity = id(forward)
        self.inputs: dict[int, tuple[Tensor, int]] = {}
        """Each with its version, by the id of what was passed."""
        self._copy = copy
        args = forward.args
        self.args: tuple[Any, ...]
        self.kwargs: dict[str, Any]
        if len(args) == 1 and type(args[0]) is Tensor and not forward.kwargs:
            self.args, self.kwargs = (self._keep(args[0]),), {}
        else:
            keeper = Keeper(self._keep)
            self.args, self.kwargs = keeper.make(args), keeper.make(forward.kwargs)
            self._plain = not keeper.unopened
        if device is not None:
            self.device = device
            self.rng = {CPU: _host_rng_state()} if device is CPU else rng_states(device)
            if any_autocast() and torch.is_autocast_enabled(kind := device.type):
                self.autocast = {kind: torch.get_autocast_dtype(kind)}

    @property
    def output(self) -> Tensor | None:
        """The excerpt of its first output, unless the user has changed that in place."""
        if self._output is None:
            return None
        kept, version = self._output
        return kept if is_dense(kept) and version_of(kept) == version else None

    def keep_output(self, output: Tensor, only: bool) -> None:
        if type(output) is not Tensor:
            return
        kept = output.detach()
        small = kept.numel() <= OUTPUT_ELEMENTS
        if not small or is_view(output):
            if not is_dense(kept):
                return
            kept = excerpt(kept).clone()  # A view would keep all of its base alive.
        self._output, self.output_is_whole = (kept, version_of(kept)), only and small

    def has_drawn(self) -> bool:
        """Whether the host's generator has moved since the pass began."""
        return CPU in self.rng and not torch.equal(self.rng[CPU], _host_rng_state())

    def backdate(self, rng: Tensor | None, version: int) -> None:
        """For a pass on the host, without autocast, that began some time ago."""
        self.rng, self.autocast = self.rng if rng is None else {CPU: rng}, _NOTHING
        self.inputs = {key: (tensor, version) for key, (tensor, _) in self.inputs.items()}

    def overwritten(self) -> bool:
        """Whether the inputs are gone, or have been changed in place."""
        for tensor, version in self.inputs.values():
            if version >= 0 and version_of(tensor) != version:
                return True
        return self._lost

    def measure(self, *, compact: bool = False) -> None:
        """Sets ``holdings``. With ``compact``, views are first replaced by copies."""
        if self._plain and not compact:
            self.holdings = {}
            for tensor, _ in self.inputs.values():
                self.holdings |= holdings_of(tensor)
            return
        self._lost, self._copy, self.inputs = self.overwritten(), False, {}
        weigher = Weigher(self._keep, INPUT_BYTES if compact else 0)
        self.args, self.kwargs = weigher.make(self.args), weigher.make(self.kwargs)
        self.holdings, self.compacted = weigher.holdings, compact

    def release(self) -> None:
        """Frees the inputs. The pass can no longer be replayed."""
        self.args, self.kwargs, self.inputs, self.holdings, self._lost = (), {}, {}, {}, True
        self.losses = None

    def _keep(self, tensor: Tensor) -> Tensor:
        # One tensor passed twice stays one: self-attention tests for that.
        if known := self.inputs.get(id(tensor)):
            return known[0]
        kept = tensor
        if tensor.requires_grad or self._copy:
            kept = tensor.detach().clone() if self._copy else tensor.detach()
            kept.requires_grad_(tensor.requires_grad)
        try:
            version = version_of(kept)
        except RuntimeError:
            version = -1  # An inference tensor has none, and cannot be changed.
        self.inputs[id(tensor)] = kept, version
        return kept


class Passes:
    """The passes behind the gradients that have not yet been applied, oldest first."""

    def __init__(self) -> None:
        self.kept: list[Pass] = []
        """Replaced, and not emptied, when its passes are done with."""
        self.by_forward: dict[int, Pass] = {}
        """The kept passes, by the id of their ``Forward``."""
        self.incomplete = False
        """Some passes have been dropped to save memory."""
        self.updated = False
        """An optimizer has stepped in the iteration under way."""
        self._used: list[Pass] = []
        self._alive: list[weakref.ref[Pass]] = []
        """The kept passes, and those of earlier steps whose results are still on a device."""
        self._gradient_bytes = 0
        self.copies_inputs = False

    def begin(self, forward: Forward, device: torch.device | None) -> None:
        """Keeps a pass; with its ``device``, all that a replay needs."""
        if self._used:
            self._retain([each for each in self.kept if each not in self._used])
        # A new pass replaces an older one whose `Forward` had the same id.
        self.by_forward[id(forward)] = new = Pass(forward, device, self.copies_inputs)
        self.kept.append(new)
        self._alive = [*filter(operator.call, self._alive), weakref.ref(new)]
        if len(self._alive) > 1:
            self._trim()

    def behind_gradients(self) -> list[Pass]:
        """Leaves out a model's validation passes, but not a model that only feeds another."""
        trained = {id(each.module) for each in self.kept if each.backpropagated}
        return [p for p in self.kept if p.backpropagated or id(p.module) not in trained]

    def add_gradient(self, forward: Forward, index: int, gradient: Tensor) -> None:
        kept = self.kept
        if kept and kept[0].carried and all(p.grad is None for p in kept[0].module.parameters()):
            # Their step was skipped, and their gradients thrown away.
            self._retain([each for each in kept if not each.carried])
        owner = self.by_forward.get(id(forward))
        if owner is None:
            return
        owner.backpropagated = True
        if owner.device is None or type(gradient) is not Tensor or index in owner.abridged:
            return
        if gradient.requires_grad:
            gradient = gradient.detach()
        if gradient.layout is torch.strided:
            size = gradient.untyped_storage().nbytes()  # It may be a view of a larger gradient.
        else:
            size = int(sum(holdings_of(gradient).values()))
        if index in owner.gradients:
            gradient = owner.gradients[index] + gradient
        elif self._gradient_bytes + size <= GRADIENT_BYTES:
            self._gradient_bytes += size
            owner.gradient_bytes += size
        else:
            real = gradient.abs() if gradient.is_complex() else gradient
            real = real if real.layout is torch.strided else sparse_values(real)
            gradient = torch.stack(torch.aminmax(real)).to(gradient.dtype)
            owner.abridged += (index,)
        owner.gradients = {**owner.gradients, index: gradient}

    def note_update(self) -> None:
        """The passes that have had their backward may go, once all optimizers have stepped."""
        self.updated = True
        self._used = used = []
        for each in self.kept:
            if each.backpropagated:
                used.append(each)
                # Copies are only worth their cost in a loop that overwrites its batches.
                if each.overwritten():
                    self.copies_inputs = True

    def carry_over(self) -> None:
        """Ends an iteration whose gradients an optimizer may still come for."""
        self._retain([each for each in self.kept if each.backpropagated])
        for each in self.kept:
            each.carried = True

    def clear(self) -> None:
        self.kept, self.by_forward, self._used = [], {}, []
        self._gradient_bytes = 0
        self.updated = self.incomplete = False

    def _trim(self) -> None:
        alive: list[Pass] = list(filter(None, map(operator.call, self._alive)))
        for each in alive:
            if each.holdings is None:
                each.measure()
        if _weight(alive) > INPUT_BYTES:
            for each in alive:
                if not each.compacted:
                    each.measure(compact=True)
        while len(alive) > MAX_PASSES or (len(alive) > 1 and _weight(alive) > INPUT_BYTES):
            oldest = alive.pop(0)
            oldest.release()
            self._alive = list(map(weakref.ref, alive))
            if oldest in self.kept:
                self._retain([each for each in self.kept if each is not oldest])
                self.incomplete = self.kept[0].follows_dropped = True

    def _retain(self, passes: list[Pass]) -> None:
        if len(passes) < len(self.kept):
            self._gradient_bytes = sum(each.gradient_bytes for each in passes)
        self.kept, self._used = passes, []
        self.by_forward = {each.identity: each for each in passes}
        self.incomplete = self.incomplete and bool(passes)


def _weight(passes: list[Pass]) -> float:
    """The bytes that the inputs of two or more passes keep alive.

    What the last two passes share, such as a data set that both are slices of, does not count. The
    training loop is holding it anyway.
    """
    held: Holdings = {}
    for each in passes:
        held |= each.holdings or {}
    for key in (passes[-1].holdings or {}).keys() & (passes[-2].holdings or {}).keys():
        del held[key]
    return sum(held.values())
