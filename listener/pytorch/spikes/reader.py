"""Gives each kept pass the losses of its examples, in the cheapest way that works for the loop."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainmon.listener.base.deferred import Deferred, gather
from trainmon.listener.pytorch.containers import differentiable
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.nan.inputs import holdings_of, is_dense
from trainmon.listener.pytorch.nan.passes import OUTPUT_ELEMENTS, Pass, Passes
from trainmon.listener.pytorch.private import backward, core
from trainmon.listener.pytorch.probe import NO_REST, UNTIL_SAMPLED, Context, Forward, Probe
from trainmon.listener.pytorch.spikes.graph import HAND_WRITTEN, read_terms
from trainmon.listener.pytorch.spikes.logits import Logits
from trainmon.listener.pytorch.spikes.outputs import Formula, find_formula
from trainmon.listener.pytorch.spikes.terms import Losses
from trainmon.listener.tensors.measure import fetch, on_host

GRADIENT = "gradient"
"""The name of ``Losses`` that are only the norms of the output's gradient."""
LOGIT_BYTES = 64 << 20
"""The most that the logits of an opaque loss keep alive, over the passes of a step."""


class LossReader(Probe):
    """Reads the loss's graph before each backward pass, unless the loop has a small output on the
    host. The flight recorder keeps such an output with its gradient, so this probe then rests."""

    audits = True
    in_light_iterations = False

    def __init__(self, context: Context, events: Events, passes: Passes) -> None:
        self._context, self._passes = context, passes
        self._hook = events.wrap(self._backward_called)
        backward.prepare()
        self._latest: weakref.ref[Pass] | None = None
        """The pass whose loss is still to come. It may never get a backward pass."""
        self._shape: tuple[int, set[int]] = (0, set())
        """Its rows, and how many targets a row may have."""
        self._studied: weakref.ref[Pass] | None = None
        """The same pass, if its output is small enough to be tried as a source of the losses."""
        self._formula: Formula | None = None
        self._needed: bool | None = None
        """Whether every step has to be read. None until a loss has been seen."""
        self._has_own_loss = False
        """Whether the loop has been seen to compute a loss from the model's output."""

    def rest(self) -> float:
        return 0 if self._needed is None else NO_REST if self._needed else UNTIL_SAMPLED

    def forward_ended(self, forward: Forward, output: Any) -> None:
        context = self._context
        kept = self._passes.by_forward.get(id(forward))
        if kept is None or output is None:
            return
        plain = type(output) is Tensor and is_dense(output) and 0 < output.ndim <= 2
        small = plain and on_host(output) and output.numel() <= OUTPUT_ELEMENTS
        if small and self._needed is False and not context.auditing:
            return
        inputs = [tensor for tensor, _ in kept.inputs.values() if is_dense(tensor)]
        outputs = [each for each in differentiable(output) if type(each) is Tensor]
        shapes = [each.shape for each in (*inputs, *outputs) if each.ndim]
        if not shapes or not shapes[0][0]:
            return
        rows = shapes[0][0]
        lengths = {math.prod(shape[1:end]) for shape in shapes for end in (2, 3)}
        self._shape = rows, lengths | {length - 1 for length in lengths}
        scalars = [each.grad_fn for each in outputs if each.numel() == 1 and each.grad_fn]
        if scalars:
            kept.losses = read_terms(scalars, *self._shape)
            if kept.losses and kept.losses[0].name != HAND_WRITTEN:
                self._needed = True
                return
            if not (kept.losses or self._has_own_loss):
                self._keep_logits(kept, outputs, inputs)
        self._latest = weakref.ref(kept)
        self._studied = self._latest if small else None
        backward.await_backward(self._hook)

    def backward_ended(self) -> None:
        kept, self._studied = self._studied() if self._studied else None, None
        if kept is None or self._needed or not (copies := _output_and_gradient(kept)):
            return
        terms = kept.losses if isinstance(kept.losses, list) else []
        truth, summed = (terms[0].fetch()(), terms[0].summed) if terms else (None, False)
        output, gradient = copies()
        if len(terms) < 2 and len(output) == self._shape[0] and np.isfinite(gradient).all():
            self._formula = find_formula(output, gradient, truth, summed) or self._formula
        self._needed = bool(terms) and not self._formula

    def close(self) -> None:
        backward.stop_awaiting(self._hook)

    def fetch(self, kept: Pass) -> Deferred[list[Losses]] | None:
        """Starts the copies of a pass's losses, with one entry for each term."""
        if isinstance(kept.losses, Logits):
            return None if kept.overwritten() and kept.losses.labels else kept.losses.fetch()
        if kept.losses:
            return gather(term.fetch() for term in kept.losses)
        if not (copies := _output_and_gradient(kept)):
            return None
        formula = self._formula

        def invert(arrays: list[Any]) -> list[Losses]:
            if found := formula and formula(*arrays):
                return [found]
            gradient = arrays[1].reshape(len(arrays[1]), -1).astype(np.float64)
            norms = np.linalg.norm(gradient, axis=1, keepdims=True)
            if np.allclose(norms, norms.max(), atol=0):  # As for an L1 loss: they rank nothing.
                return []
            return [Losses(GRADIENT, norms, np.ones(norms.shape, bool))]

        return copies.then(invert)

    def _backward_called(self, roots: Sequence[Tensor]) -> None:
        if core.in_backward() or core.is_transformed():
            return
        backward.stop_awaiting(self._hook)
        kept, self._latest = self._latest() if self._latest else None, None
        if kept is None:
            return
        scalars = (each for each in roots if type(each) is Tensor and each.numel() == 1)
        terms = read_terms([each.grad_fn for each in scalars if each.grad_fn], *self._shape)
        if terms and not (isinstance(kept.losses, Logits) and terms[0].name == HAND_WRITTEN):
            kept.losses, self._has_own_loss = terms, True
        if self._studied is None:
            self._needed = self._needed or bool(kept.losses)
        elif kept.device is None:  # The flight recorder keeps no output.
            self._needed = bool(terms)

    def _keep_logits(self, kept: Pass, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        loss = next(each for each in outputs if each.numel() == 1)
        logits = next((each for each in outputs if each.ndim > 1 and is_dense(each)), None)
        if logits is None:
            return
        guess = Logits(logits, loss.reshape(()), inputs)
        if guess.labels:
            kept.losses = guess
            # On the host, the step is judged at once, so most logits need never be reduced.
            size = sum(holdings_of(logits).values()) * len(self._passes.kept)
            if size > LOGIT_BYTES or guess.stride > 1 or not on_host(logits):
                guess.reduce()


def _output_and_gradient(kept: Pass) -> Deferred[list[Any]] | None:
    output, gradient = kept.output, kept.gradients.get(0)
    if output is None or gradient is None or not kept.output_is_whole or kept.abridged:
        return None
    if not (0 < output.ndim <= 2 and output.numel() > 1 and is_dense(gradient)):
        return None
    if output.is_complex() or gradient.shape != output.shape:
        return None
    return gather([fetch(output), fetch(gradient)])
