"""Finds the op that made a NaN in the loss function, by playing its tape on the step's tensors.

A tape of an earlier step has no tensors, so they are looked for among the loop's variables. What
is found there is a guess. It counts only if it gives the gradient that really reached the model.
"""

import math
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from trainmon.listener.base import trees
from trainmon.listener.pytorch.nan import values
from trainmon.listener.pytorch.nan.passes import Pass
from trainmon.listener.pytorch.nan.playback import Program, host_copies, play, program_of
from trainmon.listener.pytorch.nan.sandbox import Refused, Sandbox, isolated
from trainmon.listener.pytorch.nan.sites import OpLocator
from trainmon.listener.pytorch.nan.tape import Slot, Tape, is_plain
from trainmon.listener.pytorch.nan.tracer import Birth, Tracer
from trainmon.listener.pytorch.private.core import without_function_modes
from trainmon.listener.pytorch.tracing.locator import is_users
from trainmon.listener.tensors.private import unobserved
from trainmon.reports.incidents import Origin

MAX_GUESSES = 32
"""How many choices of tensors are tried for one tape."""
PLAYED_BYTES = 512 << 20
"""The most bytes of arguments that one investigation plays, in all its tries together."""
_TOLERANCE = 1e-2
"""A device and the CPU round half precision differently."""
_MOST_ITEMS, _MOST_OBJECTS, _DEEPEST = 300, 20_000, 3
_NOT_OPENED = (type, types.ModuleType, types.FunctionType)


@dataclass
class LossFault:
    """A run of the loss function that has gone wrong as the real one did."""

    origin: Origin
    program: Program
    tensors: dict[int, Tensor]
    root: int
    exact: bool
    """The finite part of the gradient was the same too."""
    output: tuple[Pass, int, int] | None
    """The pass and the index of the output that the loss was given, and its number there."""


class LossSearch:
    """Waits for the device. ``outputs`` are those of a replay, and ``loss`` may be 0 if unknown."""

    def __init__(self, passes: Sequence[Pass], outputs: Sequence[Tensor], loss: float) -> None:
        self._passes, self._loss = [each for each in passes if each.rng], loss
        self._replayed = list(outputs)
        self._outputs = [p.output for p in passes if p.output_is_whole and p.output is not None]
        seen = [(p, at, gradient) for p in passes for at, gradient in p.gradients.items()]
        self._gradients = [each for each in seen if values.level(each[2])] or seen
        """Each with its pass and its index. If some are not finite, only those."""
        known = [*outputs, *self._outputs, *(each for *_, each in seen)]
        known += [tensor for each in passes for tensor, _ in each.inputs.values()]
        self._sizes = {size for each in known if is_plain(each) for size in each.shape}
        self._bytes = 0

    def run(self, tapes: Sequence[Tape]) -> LossFault | None:
        """Returns None unless all the runs that fit agree on the op."""
        if not (tapes and self._passes):
            return None
        found: list[LossFault] = []
        with unobserved(), without_function_modes():
            for tape in tapes:
                for tensors in self._guesses(tape):
                    fault = self._attempt(tape, tensors)
                    if fault and (fault.exact or tape.is_complete):
                        return fault
                    found += [fault] if fault else []
        places = {(each.origin.op, each.origin.file, each.origin.line) for each in found}
        return found[0] if len(places) == 1 else None

    def _guesses(self, tape: Tape) -> Iterator[dict[int, Tensor]]:
        """The likeliest first."""
        choices = [self._candidates(slot) for slot in tape.slots.values()]
        picks = islice(product(*(range(len(each)) for each in choices)), 100 * MAX_GUESSES)
        for pick in sorted(picks, key=sum)[:MAX_GUESSES]:
            yield {n: each[at] for n, each, at in zip(tape.slots, choices, pick, strict=True)}

    def _candidates(self, slot: Slot) -> list[Tensor]:
        original = slot.original()
        if slot.held is not None or isinstance(original, nn.Parameter):
            found = [original if slot.held is None else slot.held]
        elif slot.requires_grad:
            with_graph = [each for each in self._variables if each.grad_fn is not None]
            found = [*self._replayed, *self._outputs, original, *with_graph]
        else:
            # A constant, such as the weights of classes, is still there. A target is a new one.
            plain = [each for each in self._variables if not each.requires_grad]
            found = [*plain, original] if slot.shape else [original, *plain]
        fitting = {id(each): each for each in found if each is not None and self._fits(slot, each)}
        # If the model's output is not finite, the loss function has only passed that on.
        return [
            each
            for each in fitting.values()
            if not (slot.requires_grad and _is_spoiled(each, masks=bool(self._replayed)))
        ]

    def _fits(self, slot: Slot, tensor: Tensor) -> bool:
        if not is_plain(tensor) or (tensor.dtype, tensor.ndim) != (slot.dtype, len(slot.shape)):
            return False
        pairs = zip(slot.shape, tensor.shape, strict=True)
        return all(old == new or new in self._sizes for old, new in pairs)

    @cached_property
    def _variables(self) -> list[Tensor]:
        """The tensors that the user's running functions can reach in a few steps, nearest first."""
        waiting: deque[tuple[Any, int]] = deque()
        # The frame of `cached_property` would pass for the user's, and it holds our own tensors.
        frame: types.FrameType | None = sys._getframe(2)
        while frame is not None:
            if is_users(frame):
                waiting.extend((value, 0) for value in list(frame.f_locals.values()))
            frame = frame.f_back
        found: list[Tensor] = []
        seen: set[int] = set()
        while waiting and len(seen) < _MOST_OBJECTS:
            node, depth = waiting.popleft()
            if type(node) in trees.ATOMS or id(node) in seen:
                continue
            seen.add(id(node))
            if issubclass(type(node), Tensor):
                found += [node] if is_plain(node) else []
            elif depth < _DEEPEST:
                waiting.extend((child, depth + 1) for child in _children(node))
        return found

    def _attempt(self, tape: Tape, tensors: dict[int, Tensor]) -> LossFault | None:
        size = sum(each.nbytes for each in tensors.values())
        if self._bytes + size > PLAYED_BYTES:
            return None
        self._bytes += size
        sizes = {
            old: new
            for number, slot in tape.slots.items()
            for old, new in zip(slot.shape, tensors[number].shape, strict=True)
            if old != new
        }
        if (program := program_of(tape, sizes)) is None:
            return None
        try:
            with isolated(self._passes[-1]):
                given = {
                    number: tensors[number].data.cpu().requires_grad_(slot.requires_grad)
                    for number, slot in tape.slots.items()
                }
                return self._play(program, given, tape.root)
        except (Exception, Refused):  # A wrong guess may not fit the calls at all.
            return None

    def _play(self, program: Program, given: dict[int, Tensor], root: int) -> LossFault | None:
        leaves = {number: each for number, each in given.items() if each.requires_grad}
        locator = OpLocator({}, boundary=sys._getframe())
        tracer, copies = Tracer(locator), host_copies(given)
        with Sandbox(tracer.intercept, leaves.values()):
            loss = play(program, copies, locator)[root]
            found = torch.autograd.grad(loss, [*leaves.values()], allow_unused=True)
        gradients = {n: each for n, each in zip(leaves, found, strict=True) if each is not None}
        birth = _blame(tracer.birth_of([loss]), tracer.birth_of(gradients.values()))
        if birth is None or (not math.isfinite(self._loss) and not values.level(loss)):
            return None
        fault = LossFault(birth.root.origin, program, given, root, exact=False, output=None)
        for (kept, index, real), (number, again) in product(self._gradients, gradients.items()):
            real = real.cpu()
            if index in kept.abridged:
                again = torch.stack(torch.aminmax(again))
            if real.shape == again.shape and torch.equal(real.isfinite(), again.isfinite()):
                fault.output = kept, index, number
                real, again = (each.nan_to_num(0, 0, 0).double() for each in (real, again))
                close = bool((real - again).norm() <= _TOLERANCE * real.norm())
                fault.exact = close and bool(real.any())
                if close:
                    return fault
        if fault.output and values.level(gradients[fault.output[2]]):
            return fault  # A weight in the loss, or a random number, may have changed since.
        if self._gradients:
            return None
        if math.isfinite(self._loss) and any(each.output_unseen for each in self._passes):
            return fault if any(map(values.level, gradients.values())) else None
        return fault if values.level(loss) == values.level(self._loss) else None


def _blame(forward: Birth | None, backward: Birth | None) -> Birth | None:
    """What has spoiled the gradient. ``log(0)`` spoils the loss first, and is blamed for that."""
    if forward and backward:
        first, second = forward.root.origin, backward.root.origin
        return forward if (first.op, first.line) == (second.op, second.line) else backward
    return forward or backward


def _is_spoiled(tensor: Tensor, *, masks: bool) -> bool:
    """With ``masks``, a replay has shown that the model puts its infinities there on purpose."""
    return values.is_tainted(tensor) and not (masks and values.only_falls(tensor))


def _children(node: Any) -> list[Any]:
    """What a container or an object holds. No code of the user's is run to find that out."""
    for base in (dict, list, tuple):
        if issubclass(type(node), base):
            items = dict.values(node) if base is dict else base.__iter__(node)
            return list(islice(items, _MOST_ITEMS))
    if issubclass(type(node), _NOT_OPENED) or str(type(node).__module__).startswith(
        "trainmon.listener"
    ):
        return []
    return list(islice(trees.attributes(node).values(), _MOST_ITEMS))
