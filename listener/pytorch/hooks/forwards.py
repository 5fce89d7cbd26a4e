"""Notices forward and backward passes, through hooks on the model's outermost modules."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch import naming
from trainmon.listener.pytorch.containers import differentiable, tensors_in
from trainmon.listener.pytorch.hooks import timeline
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.hooks.seen import Seen
from trainmon.listener.pytorch.hooks.shortcut import Entry, Shortcut
from trainmon.listener.pytorch.private import core, dynamo
from trainmon.listener.pytorch.probe import Context, Forward

# Some loops never call the model itself. Look this many levels down for the modules that they call.
_DEEPEST_ENTRY = 3


class ForwardWatcher:
    """These are the only module hooks that stay attached between iterations."""

    def __init__(
        self,
        context: Context,
        iteration: Iteration,
        seen: Seen,
        events: Events,
        times: timeline.Timeline,
        shortcut: Shortcut,
        start_audit: Callable[[], None],
    ) -> None:
        self._context, self._iteration, self._seen = context, iteration, seen
        self._events, self._times, self._shortcut = events, times, shortcut
        self._start_audit = start_audit
        # By `module.training`: how many iterations have had a validation pass, and the last one.
        self._validations = {True: (0, -1), False: (0, -1)}
        self._validating: dict[int, Forward] = {}
        self._hooks = core.Hooks()
        self._entries = {key: [(key, model)] for key, model in context.models.items()}
        """For each model, the modules that are hooked as its entry points."""
        self._depth = 0
        self._deeper = core.Hooks()
        self._compiled_calls: dict[int, int] = {}
        """By thread: how often it had entered compiled code when its open call began."""
        # Hooks on a model's parts, kept while it is unclear whether the model itself is called.
        self._in_doubt: dict[str, core.Hooks] = {}
        self.open: dict[int, tuple[nn.Module, Forward | None]] = {}
        """By thread: the outermost call under way, and its pass if gradients are on."""
        self.unseen = set(context.models)
        """The keys of the models of which no call has been seen."""
        self._trains_in_eval_mode: set[str] = set()
        self._on_gradient = events.wrap(self._gradient_arrived)
        self._await_backward_end = core.after_backward(events.wrap(self._backward_ended))

    def attach(self) -> None:
        for key, [(_, model)] in self._entries.items():
            self._entries[key] = _callable(key, model)
            self._hook(key, self._hooks)
            if not getattr(model, "automatic_optimization", True):
                # In Lightning's GANs, the module's own `forward` is the generator alone.
                self._descend(key, self._hooks)
            elif hasattr(model, "training_step"):  # Lightning calls that; it may call the parts.
                self._in_doubt[key] = core.Hooks()
                self._descend(key, self._in_doubt[key])

    def look_deeper(self) -> bool:
        """Hooks the next level of the unseen models. Returns False if there is none left."""
        if self._depth == _DEEPEST_ENTRY:
            if self._context.ran_compiled and len(self.unseen) == len(self._entries):
                self._deeper.remove()  # They see nothing, and every compiled call has to move them.
            return False
        self._depth += 1
        for key in [key for key in self._entries if key in self.unseen]:
            self._descend(key, self._deeper)
        return True

    def end_interrupted(self) -> None:
        """Ends this thread's open pass. After Ctrl-C, torch does not call the hook that would."""
        if opened := self.open.get(get_ident()):
            self._ended(opened[0], (), None)

    def only_entry(self) -> Entry | None:
        """The model, if the loop calls it and no other module is hooked."""
        if len(self._entries) > 1 or self._depth or self._in_doubt or self.unseen or self.open:
            return None
        entries = next(iter(self._entries.values()), [])
        if len(entries) != 1 or entries[0][1] not in self._context.models.values():
            return None
        return Entry(*entries[0], self.follow, self._hooks.switch_after)

    def follow(self, forward: Forward, output: object) -> None:
        """Hooks the gradient of each tensor in a pass's output."""
        plain = type(output) is Tensor and not output.is_nested
        outputs: list[Any] = [output] if plain else differentiable(output)
        for index, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                core.on_gradient(tensor, partial(self._on_gradient, forward, index))

    def close(self) -> None:
        for hooks in (self._hooks, self._deeper, *self._in_doubt.values()):
            hooks.remove()
        self.end_interrupted()

    def _descend(self, key: str, hooks: core.Hooks) -> None:
        self._entries[key] = [
            found
            for name, module in self._entries[key]
            if not any(map(core.is_compiled, naming.wrappings(module)))
            for part, child in naming.children(module)
            for found in _callable(naming.join(name, part), child)
        ]
        self._hook(key, hooks)

    def _hook(self, key: str, hooks: core.Hooks) -> None:
        wrap = self._events.wrap
        entries = self._entries[key]
        # A loop may train through a compiled wrapper, and validate or generate without it.
        wrapped = [(name, naming.unwrap(each)) for name, each in entries if _wraps_compiled(each)]
        for name, module in entries + wrapped:
            compiled = any(map(core.is_compiled, naming.wrappings(module)))
            # FSDP2 gathers the weights in a hook of its own. That time is no wait for data.
            sharded = any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)
            started = wrap(partial(self._started, key, name, compiled))
            hooks.before(module, self._shortcut.before_forward(started), first=sharded)
            hooks.after(module, self._shortcut.after_forward(wrap(self._ended)))

    def _started(
        self, key: str, name: str, compiled: bool, module: nn.Module, args: Any, kwargs: Any
    ) -> None:
        thread = get_ident()
        if thread in self.open:
            self.unseen.discard(key)
            if self.open[thread][0] is not module:
                return
            self.end_interrupted()
        if core.backward_id() != -1 or core.functorch_is_active() or core.jit_tracer():
            return
        self.unseen.discard(key)
        forward = Forward(name, module, args, kwargs, compiled) if torch.is_grad_enabled() else None
        # Validation may have gradients on. Only a backward pass shows that eval mode trains.
        trains = forward is not None and (module.training or name in self._trains_in_eval_mode)
        self._times.enter(timeline.FORWARD if trains else timeline.VALIDATION)
        self.open[thread], self._compiled_calls[thread] = (module, forward), dynamo.thread.calls
        if trains:
            if name in self._in_doubt:
                self._in_doubt.pop(name).remove()
            seen, iteration = self._seen, self._iteration
            seen.forward = iteration.training = True
            if seen.counted is None or seen.counted == name:
                batch = args[0] if args and type(args[0]) is Tensor else None
                if batch is None:
                    batch = next(iter(tensors_in((args, kwargs))), None)
                if batch is not None and not batch.is_nested and batch.ndim:
                    seen.counted = name
                    iteration.examples = (iteration.examples or 0) + batch.shape[0]
        else:
            self._count_validation(module.training)
            if handler := self._events.handlers["validation_started"]:
                self._validating[thread] = Forward(name, module, args, kwargs, compiled)
                handler(self._validating[thread])
        if forward and (handler := self._events.handlers["forward_started"]):
            handler(forward)

    def _count_validation(self, in_train_mode: bool) -> None:
        """The 1st, 2nd, 4th, 8th... validation is audited. Each mode has its own count, so that a
        pass without gradients in every step does not take the turns of the real validation."""
        count, last = self._validations[in_train_mode]
        if last != self._context.iteration:
            self._validations[in_train_mode] = count + 1, self._context.iteration
            if (count + 1).bit_count() == 1:
                self._start_audit()

    def _ended(self, module: nn.Module, args: object, output: object) -> None:
        thread = get_ident()
        opened, forward = self.open.get(thread, (None, None))
        if opened is not module:
            return
        del self.open[thread]
        ran_compiled = self._compiled_calls.pop(thread) != dynamo.thread.calls
        if thread in self._validating:
            self._validating[thread].ran_compiled = ran_compiled
            self._events.emit("validation_ended", self._validating.pop(thread), output)
        if forward is None:
            return
        forward.ran_compiled = ran_compiled
        self.follow(forward, output)
        try:
            if handler := self._events.handlers["forward_ended"]:
                handler(forward, output)
        finally:
            # The gradient hooks live as long as the graph, and must not keep the batch alive.
            forward.args, forward.kwargs = (), {}

    def _gradient_arrived(self, forward: Forward, index: int, gradient: Tensor | None) -> None:
        if gradient is None or core.is_batched(gradient):
            return
        if core.functorch_is_active() or core.jit_tracer():
            return
        seen = self._seen
        if not seen.in_backward:
            seen.in_backward = seen.backward = self._iteration.training = True
            self._times.enter(timeline.BACKWARD)
            self._await_backward_end()
        if not forward.module.training:
            self._trains_in_eval_mode.add(forward.name)
        self._context.backward_passes += 1
        if handler := self._events.handlers["backward_started"]:
            handler(forward, index, gradient)

    def _backward_ended(self) -> None:
        self._seen.in_backward = False
        self._times.enter(None)
        if handler := self._events.handlers["backward_ended"]:
            handler()


def _wraps_compiled(module: nn.Module) -> bool:
    return any(map(core.is_compiled, list(naming.wrappings(module))[:-1]))


def _callable(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    """``module``, or the contents of a mere container. TorchScript modules take no hooks."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    if core.has_forward(module):
        return [(name, module)]
    parts = naming.children(module)
    return [found for part, child in parts for found in _callable(naming.join(name, part), child)]
