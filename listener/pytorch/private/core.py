"""torch's private means of watching a model without being seen."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

from trainmon.listener.pytorch.private import dynamo

_HOOK_DICTS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def without_function_modes() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = torch._C.DisableTorchFunction()
    return context


# These are torch's own C functions, for hooks that run at every step.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""-1 outside a backward pass."""
functorch_is_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_batched: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
"""True for the gradients of ``is_grads_batched=True``, which a vectorized ``jacobian`` uses."""
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
"""False for the stand-ins that ``vmap`` and its kin leave behind."""
jit_tracer: Callable[[], object] = torch._C._get_tracing_state
version_of: Callable[[Tensor], int] = attrgetter("_version")
is_exporting: Callable[[], bool] = partial(getattr, torch.compiler, "_is_compiling_flag")
"""True where ``torch.export`` runs Python code on stand-in tensors."""


def in_backward() -> bool:
    """Checkpointing runs forward passes again there."""
    return backward_id() != -1


def in_custom_function() -> bool:
    """Whether the ``forward`` of an ``autograd.Function`` is running. Unlike ``no_grad``, that also
    switches off forward-mode gradients."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def after_backward(callback: Callable[[], None]) -> Callable[[], None]:
    """Call the result within a backward pass. It calls back at the very end, after DDP averages."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    return partial(queue, partial(queue, callback))


def on_gradient(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    """``register_hook`` for a tensor with a ``grad_fn``, without the cost of making a handle."""
    if type(tensor) is Tensor and tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict({-1: hook})
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    else:
        tensor.register_hook(hook)


def is_transformed() -> bool:
    """Whether tensors are stand-ins now: under ``vmap`` and its kin, or while tracing."""
    return functorch_is_active() or jit_tracer() is not None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense and has its own data, so that an op on it runs nobody else's code."""
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    special = dispatches or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not special


def pytree_children(node: object) -> list[Any] | None:
    """The children of ``node``, if its class is registered as a pytree."""
    registered = _pytree.SUPPORTED_NODES.get(type(node))
    return None if registered is None else list(registered.flatten_fn(node)[0])


def is_compiled(module: nn.Module) -> bool:
    """Whether all of ``module`` is compiled code. Other modules may still call some."""
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or dynamo.is_compiled(module.forward)
    )


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def contents(modules: Iterable[nn.Module]) -> list[object]:
    """The names and objects of each one's own children and parameters, in a flat list."""
    found: list[object] = []
    for module in modules:
        for own in (module._modules, module._parameters):
            found += chain.from_iterable(own.items())
        found.append(module)
    return found


class Hooks:
    """Forward hooks that compiled code, copies, pickles and TorchScript do not see."""

    def __init__(self) -> None:
        self._attached: list[tuple[nn.Module, int]] = []
        self._after: list[tuple[nn.Module, int, Callable[..., None]]] = []

    def before(self, module: nn.Module, hook: Callable[..., None], *, first: bool = False) -> None:
        handle = module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
        self._add(module, handle, first)

    def after(self, module: nn.Module, hook: Callable[..., None]) -> None:
        """``hook`` is also called when the forward pass raises."""
        handle = module.register_forward_hook(hook, always_call=True)
        self._add(module, handle, False)
        self._after.append((module, handle.id, hook))

    def switch_after(self, on: bool) -> None:
        """Takes the hooks of ``after`` off their modules, or puts them back."""
        for module, key, hook in self._after:
            if on:
                module._forward_hooks[key] = hook
            else:
                module._forward_hooks.pop(key, None)

    def remove(self) -> None:
        self._after = []
        for module, key in self._attached:
            dynamo.remove_hook(key)
            for hooks in _hook_dicts(module):
                if vars(hooks) and dynamo.our_hook_ids.isdisjoint(hooks):
                    vars(hooks).clear()
        self._attached = []

    def _add(self, module: nn.Module, handle: RemovableHandle, first: bool) -> None:
        self._attached.append((module, handle.id))
        holders = [hooks for hooks in _hook_dicts(module) if handle.id in hooks]
        for hooks in holders:
            _conceal(hooks)
        dynamo.add_hook(handle.id, holders, first=first)


def hook_steps(
    optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., None]
) -> Callable[[], None]:
    """Adds two step hooks, after the user's, and returns a function that removes them.

    They cannot be taken away like a module's: torch iterates over an optimizer's hooks while it
    calls them, and one of the user's may call compiled code. So they are not in the dict, which is
    what Dynamo reads, but only in what its ``values`` returns.
    """
    pre, post = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return _extend((pre, before), (post, after))


def switch_after_step(optimizer: Optimizer, after: Callable[..., None], on: bool) -> None:
    """Pauses the second hook of ``hook_steps``, or resumes it. A builtin keeps its place."""
    ours = vars(optimizer._optimizer_step_post_hooks)["ours"]
    ours[ours.index(slice if on else after)] = after if on else slice


def hook_all_steps(before: Callable[..., Any], after: Callable[..., None]) -> Callable[[], None]:
    """Like ``hook_steps``, for every optimizer. These two run outside an optimizer's own hooks."""
    dynamo.never_compile(before)
    dynamo.never_compile(after)
    return _extend((_global_optimizer_pre_hooks, before), (_global_optimizer_post_hooks, after))


def _extend(*pairs: tuple[Any, Any]) -> Callable[[], None]:
    for hooks, hook in pairs:
        ours = vars(hooks).setdefault("ours", [])
        ours.append(hook)
        vars(hooks)["values"] = partial(chain, OrderedDict.values(hooks), ours)
        dynamo.extended_hook_dicts[id(hooks)] = hooks

    def remove() -> None:
        for hooks, hook in pairs:
            vars(hooks)["ours"].remove(hook)
            if not vars(hooks)["ours"]:
                dynamo.extended_hook_dicts.pop(id(hooks), None)
                vars(hooks).clear()

    return remove


def _hook_dicts(module: nn.Module) -> list[OrderedDict[int, Any]]:
    return [getattr(module, name) for name in _HOOK_DICTS]


def _conceal(hooks: OrderedDict[int, Any]) -> None:
    """Pickling and copying ask the instance for ``__reduce_ex__``, and TorchScript for ``values``.
    A module's call goes through ``items``, which stays as it is."""

    def theirs() -> OrderedDict[int, Any]:
        return OrderedDict(item for item in hooks.items() if item[0] not in dynamo.our_hook_ids)

    vars(hooks).update(
        __reduce_ex__=lambda protocol: theirs().__reduce_ex__(protocol),
        values=lambda: theirs().values(),
    )


@contextmanager
def own_autocast_cache() -> Iterator[None]:
    """Weights that autocast casts without gradients must not be cached for the real pass."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
