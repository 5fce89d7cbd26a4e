"""Reruns kept passes op by op, on a copy of the model, to find where a NaN was born."""

import contextvars
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain

import torch
from torch import Tensor, nn

from trainmon.listener.pytorch.containers import differentiable, tensors_in
from trainmon.listener.pytorch.naming import unwrap
from trainmon.listener.pytorch.nan import suspects, values
from trainmon.listener.pytorch.nan.incident import Verdict
from trainmon.listener.pytorch.nan.passes import Pass, excerpt
from trainmon.listener.pytorch.nan.replica import Replica
from trainmon.listener.pytorch.nan.sandbox import (
    Refused,
    Sandbox,
    Unsafe,
    collective_part,
    isolated,
)
from trainmon.listener.pytorch.nan.sites import OpLocator
from trainmon.listener.pytorch.nan.tracer import Birth, Tracer
from trainmon.listener.pytorch.nan.variables import replaced_variables
from trainmon.listener.pytorch.tracing.storages import graph_nodes
from trainmon.reports.incidents import Origin

TOLERANCE = 1e-3
"""Compiled and uncompiled code round differently."""
_NO_PASS = "no forward pass was seen"
_LIGHT = "the model's own passes were finite, and a light step keeps nothing of the loss"


class Replay:
    """Copies the models and the inputs now, so that ``run`` can come at any later time.

    ``bad_loss`` means that the loss needs explaining, and the gradients were finite. See
    ``Replica`` for the options.
    """

    def __init__(
        self,
        passes: Sequence[Pass],
        modules: Mapping[str, nn.Module],
        *,
        bad_loss: bool,
        trusting: bool,
        own_weights: bool = False,
    ) -> None:
        self._passes = list(passes)
        self._reruns: list[_Rerun] = []
        self._replica = Replica(trusting=trusting, own_weights=own_weights)
        self._failure = self._attempt(lambda: self._prepare(modules, bad_loss))

    def run(self) -> Verdict:
        """Runs each pass at most once."""
        return self._failure or self._attempt(self._search) or Verdict()

    def _attempt(self, work: Callable[[], Verdict | None]) -> Verdict | None:
        unsure = not self._replica.trusting
        try:
            return work()
        except Refused as refusal:
            return Verdict(refusal=str(refusal), unsafe=unsure and isinstance(refusal, Unsafe))
        except Exception as error:  # The user's code need not expect a second call, or a copy.
            why = f"the rerun raised `{type(error).__name__}: {error}`"
            return Verdict(refusal=why, unsafe=unsure)

    def _prepare(self, modules: Mapping[str, nn.Module], bad_loss: bool) -> None:
        models = dict.fromkeys(unwrap(each.module) for each in self._passes)
        for model in models:
            if part := collective_part(model):
                raise Refused(f"the model may run a collective (`{part}`)")
        faithful = [each for each in self._passes if each.rng and not each.overwritten()]
        if not faithful:
            raise Refused("the batch was overwritten in place" if models else _NO_PASS)
        replica = self._replica
        with torch.inference_mode(False):
            replica.add_models(models)
            copies = {name: replica.copy(module) for name, module in modules.items()}
            self._reruns = [_Rerun(each, replica, copies, bad_loss) for each in faithful]

    def _search(self) -> Verdict:
        verdicts = []
        for rerun in self._reruns:
            verdicts.append(rerun.run())
            origin = verdicts[-1].origin
            if origin and origin.phase == "forward":
                return verdicts[-1]
        # Where one pass feeds another, the gradient goes bad in the later one first.
        for verdict in reversed(verdicts):
            if verdict.origin:
                return verdict
        if not any(each.backpropagated for each in self._passes):
            # The output may be an object of the user's own class. That does not clear the model.
            return Verdict(refusal="no gradient was seen to reach the model's output")
        if any(each.output_unseen for each in self._passes):
            outputs = [output for verdict in verdicts for output in verdict.outputs]
            return Verdict(refusal=_LIGHT, replay_would_help=True, outputs=outputs)
        same = all(verdict.reproduced is not False for verdict in verdicts)
        return Verdict(reproduced=same and len(verdicts) == len(self._passes))


class _Rerun:
    """One pass of a replay."""

    def __init__(
        self, kept: Pass, replica: Replica, modules: Mapping[str, nn.Module], bad_loss: bool
    ) -> None:
        self._kept, self._replica = kept, replica
        self._modules, self._bad_loss = modules, bad_loss
        real = unwrap(kept.module)
        self._model: nn.Module = replica.copy(real)
        self._args, self._kwargs = replica.copy(kept.args), replica.copy(kept.kwargs)
        trained = chain(real.parameters(), real.buffers(), tensors_in((kept.args, kept.kwargs)))
        found = {id(each): replica.leaves.get(id(each)) for each in trained if each.requires_grad}
        self._leaves = [leaf for leaf in found.values() if leaf is not None]
        """The tensors whose gradients count."""
        self._verdict = Verdict(culprit=kept)

    def run(self) -> Verdict:
        with isolated(self._kept), replaced_variables(self._replica):
            contextvars.copy_context().run(self._trace)
        return self._verdict

    def _trace(self) -> None:
        kept, args, kwargs = self._kept, self._args, self._kwargs
        locator = OpLocator(self._modules, boundary=inspect.currentframe())
        tracer = Tracer(locator)
        sandbox = Sandbox(tracer.intercept, self._replica.leaves.values())
        named = chain(self._model.named_parameters(kept.name), self._model.named_buffers(kept.name))
        weights = {name: weight for name, weight in named if not nn.parameter.is_lazy(weight)}
        for tensor, origin in (
            *suspects.tainted("input", suspects.inputs(self._model, args, kwargs)),
            *suspects.tainted("weights", weights),
        ):
            tracer.mark(tensor, Birth(origin))
        try:
            with ExitStack() as stack:
                for kind, dtype in kept.autocast.items():
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
                with sandbox:
                    outputs = differentiable(self._model(*args, **kwargs))
            self._compare(outputs)
            blamed = self._verdict.origin = self._blame(sandbox, tracer, outputs)
            if blamed.source == "loss" if blamed else kept.output_unseen:
                self._verdict.outputs = [each.detach() for each in outputs]
        finally:
            sandbox.undo()

    def _compare(self, outputs: list[Tensor]) -> None:
        then, now = self._kept.output, outputs[0] if outputs else None
        if then is not None and now is not None:
            now = excerpt(now.detach())
            self._verdict.reproduced = (
                then.shape == now.shape
                and then.dtype == now.dtype
                and torch.allclose(then, now, TOLERANCE, TOLERANCE**2, equal_nan=True)
            )

    def _blame(self, sandbox: Sandbox, tracer: Tracer, outputs: list[Tensor]) -> Origin | None:
        gradients = {i: g for i, g in self._kept.gradients.items() if i < len(outputs)}
        if self._kept.output_unseen:  # An op whose derivative is not finite spoils any gradient.
            gradients = dict(enumerate(map(torch.ones_like, outputs)))
        early = tracer.birth_of([outputs[index] for index in gradients] or outputs)
        early = None if early is None or early.given else early
        sound = {i: g for i, g in gradients.items() if not values.level(g)}
        # Only what reaches a gradient counts: an output may hold an infinity as a mask.
        late = self._backward(sandbox, tracer, outputs, sound) if sound else None
        if late and not (early and (late.given or _same_place(early, late))):
            return late.root.origin
        if early and (late or self._bad_loss or len(sound) < len(gradients) or not gradients):
            return early.root.origin
        for index in sorted(gradients.keys() - sound.keys()):
            what = "extremes of the gradient" if index in self._kept.abridged else "gradient"
            return Origin(
                source="loss",
                value=values.level(gradients[index]).word,
                phase="backward",
                operands=[
                    values.operand("output", outputs[index]),
                    values.operand(what, gradients[index]),
                ],
            )
        return None

    def _backward(
        self, sandbox: Sandbox, tracer: Tracer, outputs: list[Tensor], gradients: dict[int, Tensor]
    ) -> Birth | None:
        roots = [outputs[index] for index in gradients]
        seeds = [
            g.abs().max().expand_as(outputs[index]) if index in self._kept.abridged else g
            for index, g in gradients.items()
        ]
        if not self._leaves:
            return None
        reentrant = any("CheckpointFunction" in node.name() for node in graph_nodes(roots))
        for leaf in self._leaves:
            leaf.grad = None
        with sandbox:
            if reentrant:  # It refuses ``autograd.grad``.
                torch.autograd.backward(roots, seeds)
                found: Sequence[Tensor | None] = [leaf.grad for leaf in self._leaves]
            else:
                found = torch.autograd.grad(roots, self._leaves, seeds, allow_unused=True)
        births = filter(None, (tracer.birth_of([each]) for each in found if each is not None))
        return min(births, key=lambda birth: birth.rank, default=None)


def _same_place(*births: Birth) -> bool:
    origins = [birth.root.origin for birth in births]
    return len({(origin.op, origin.module, origin.line) for origin in origins}) == 1
