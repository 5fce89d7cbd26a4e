"""Keeps the context's modules and parameters current, and knows each optimizer's parameters."""

import operator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn
from torch.optim import Optimizer

from trainmon.listener.pytorch import naming
from trainmon.listener.pytorch.private import core, deepspeed, fsdp
from trainmon.listener.pytorch.private.layout import Layout
from trainmon.listener.pytorch.probe import Context
from trainmon.listener.pytorch.wrappers import Unwrapped
from trainmon.listener.tensors.measure import holds_data, is_dtensor
from trainmon.reports import limits
from trainmon.reports.base import clean_text

_parameters_of = operator.itemgetter("params")
# A model of few and small parameters has them all as witnesses.
_WITNESSES, _FEW, _SMALL = 3, 16, 4096
_UNKNOWN_VERSION = (
    "Parameters, gradients and updates are not recorded, because trainmon cannot read this version "
    "of DeepSpeed or FSDP ({})."
)


@dataclass
class Members:
    """An optimizer's parameters, in the model's order."""

    names: list[str]
    parameters: list[Tensor]
    group_sizes: list[int]
    scale: Tensor | None = None
    """What a library has left the gradients multiplied by."""

    @cached_property
    def witnesses(self) -> list[Tensor]:
        """A few small parameters, from the first layer to the last. A non-finite value in the
        backward pass spreads to the gradients of all layers before it, so these show it."""
        trained = [each for each in self.parameters if each.requires_grad and holds_data(each)]
        if len(trained) <= _FEW and sum(map(Tensor.numel, trained)) <= _FEW * _SMALL:
            return trained
        small = [each for each in trained if each.numel() <= _SMALL]
        if len(small) <= _WITNESSES:
            return small or sorted(trained, key=Tensor.numel)[:1]
        return [small[at * (len(small) - 1) // (_WITNESSES - 1)] for at in range(_WITNESSES)]


class ParameterRegistry:
    def __init__(self, context: Context, unwrapped: Unwrapped) -> None:
        self._context, self._unwrapped = context, unwrapped
        self._members: dict[str, Members] = {}
        self.everyone: dict[str, Tensor] = {}
        """The models' parameters, also those that hold no data yet."""
        self.names: dict[int, str] = {}
        """Names by the parameter's id, also of parameters that only an optimizer has."""
        self.awaited: list[Tensor] = []
        """The parameters that hold no data yet."""
        self._modules: list[nn.Module] = []
        self._contents: list[object] = []
        self.refresh()

    def refresh(self) -> bool:
        """Returns whether parameters have come, gone or got their data."""
        context, before = self._context, list(self._context.parameters)
        if context.layout:  # Its parameters are fixed, and are swapped out during a pass.
            return False
        now = self._list_contents()
        same = len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))
        if not (now and same):
            self._register_all()
            self._modules = [m for model in context.models.values() for m in model.modules()]
            self._contents = self._list_contents()
            if self._find_layout():
                return True
        context.parameters = {name: p for name, p in self.everyone.items() if holds_data(p)}
        self.awaited = [p for name, p in self.everyone.items() if name not in context.parameters]
        return list(context.parameters) != before

    def members(self, key: str, optimizer: Optimizer) -> Members:
        if layout := self._context.layout:
            tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            views = layout.views(tensors)
            return Members(list(views), list(views.values()), [], layout.gradient_scale(tensors))
        # `load_state_dict` replaces the groups, and `add_param_group` adds to them.
        sizes = list(map(len, map(_parameters_of, optimizer.param_groups)))
        members = self._members.get(key)
        if members is None or members.group_sizes != sizes:
            held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
            if not held.keys() <= self.names.keys():
                self.refresh()
            if self._context.layout:
                return self.members(key, optimizer)
            own = {name: held[at] for at, name in self.names.items() if at in held}
            members = self._members[key] = Members(list(own), list(own.values()), sizes)
        return members

    def _find_layout(self) -> bool:
        context, found = self._context, self._unwrapped
        own = {name: p for name, p in self.everyone.items() if isinstance(p, nn.Parameter)}
        try:
            layout = fsdp.find_layout(context.models.values(), context.modules)
            layout = layout or deepspeed.find_layout(
                own if context.models else {}, found.deepspeed_optimizer, found.deepspeed_engine
            )
        except AttributeError as error:  # Another version may have other private names.
            why = _UNKNOWN_VERSION.format(error)
            layout = Layout("The sharding library", {}, splits_layers=False, unreadable=why)
        if layout:
            layout.pieces = {_fitted(name): piece for name, piece in layout.pieces.items()}
            context.layout, context.parameters, self.awaited = layout, dict(own), []
            self.everyone = dict(own)
            context.shards.update({name: piece.shard for name, piece in layout.pieces.items()})
        return layout is not None

    def _list_contents(self) -> list[object]:
        """While these objects stay the same, no name has changed. That is far quicker to check."""
        contents = core.contents(self._modules)
        for optimizer in self._context.optimizers.values():
            for group in optimizer.param_groups:
                contents += group, *group["params"]
        return contents

    def _register_all(self) -> None:
        context = self._context
        # From its forward to its backward pass, FSDP2 puts whole tensors in its shards' place.
        shards = {name: p for name, p in self.everyone.items() if is_dtensor(p)}
        context.modules, self.everyone, self.names = {}, {}, {}
        for key, model in context.models.items():
            context.modules.update(naming.named_modules(model, key))
            for name, parameter in naming.named_parameters(model, key):
                self._register(
                    name, parameter if is_dtensor(parameter) else shards.get(name, parameter)
                )
        for key, optimizer in context.optimizers.items():
            for at, group in enumerate(optimizer.param_groups):
                given = group.get("param_names")
                for index, parameter in enumerate(group["params"]):
                    name = naming.join(key, given[index]) if given else ""
                    spare = f"{key or 'optimizer'}.{at}.{index}"
                    self._register(
                        name if name and name not in self.everyone else spare,
                        parameter,
                        own=not context.models,
                    )
        self._members.clear()

    def _register(self, name: str, parameter: Tensor, *, own: bool = True) -> None:
        if id(parameter) not in self.names:
            name = _fitted(name)
            self.names[id(parameter)] = name
            if own:
                self.everyone[name] = parameter


def _fitted(name: str) -> str:
    return clean_text(name)[: limits.NAME_LENGTH]
