"""A training that never reads a tensor, and keeps what the listener should have measured."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainmon.listener.listener import StatsListener
from trainmon.reports import metrics
from trainmon.selftest.lab import SAMPLED, STEPS, Lab
from trainmon.selftest.models import Gpt, Net, autocast_to
from trainmon.selftest.outcomes import NotApplicable, control, require
from trainmon.selftest.reference import as_array, compare, compare_statistics

OVERFLOW = 3
"""The step whose gradients overflow, in a training with a ``GradScaler``."""


class Training:
    def __init__(
        self,
        device: torch.device,
        make_model: Callable[[], Net | Gpt] = Net,
        *,
        autocast: torch.dtype | None = None,
        scaled: bool = False,
        fused: bool = False,
        compiler: dict[str, Any] | None = None,
    ) -> None:
        """``compiler`` holds the arguments of ``torch.compile``."""
        torch.manual_seed(0)
        self.device, self._autocast = device, autocast
        self._inner = inner = make_model().to(device)
        self.model: Any = torch.compile(inner, **compiler) if compiler else inner
        rate = torch.tensor(1e-3, device=device) if fused else 1e-3
        self.optimizer = torch.optim.Adam(inner.parameters(), rate, fused=fused or None)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=scaled)
        self._layer = "wide" if isinstance(inner, Net) else "blocks.1.mix"
        self._losses: list[Tensor] = []
        self._seen: dict[str, list[Tensor]] = defaultdict(list)
        self._gradients: list[Tensor] = []
        if not compiler:
            self._seen["activations"] = self.outputs_of(self._layer)

    def outputs_of(self, layer: str) -> list[Tensor]:
        """A list that gains the layer's output in each step from now on."""
        outputs: list[Tensor] = []
        module = self._inner.get_submodule(layer)
        module.register_forward_hook(lambda _, __, output: outputs.append(output.detach().clone()))
        return outputs

    def step(self, listener: StatsListener | None = None) -> None:
        weight = self._inner.get_parameter(f"{self._layer}.weight")
        inputs, targets = self._inner.batch(self.device)
        self.optimizer.zero_grad()
        with autocast_to(self._autocast, self.device):
            loss = nn.functional.cross_entropy(self.model(inputs).flatten(0, -2), targets.flatten())
        overflows = self._scaler.is_enabled() and len(self._losses) == OVERFLOW
        self._scaler.scale(loss * 1e38 if overflows else loss).backward()
        before, scale = weight.detach().clone(), self._scaler.scale(torch.ones_like(loss))
        gradients = {p: p.grad / scale for p in self._inner.parameters() if p.grad is not None}
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self._losses.append(loss.detach())
        self._gradients.append(torch.cat([each.flatten() for each in gradients.values()]))
        self._seen["gradients"].append(gradients[weight])
        self._seen["parameters"].append(weight.detach().clone())
        self._seen["updates"].append(weight.detach() - before)
        if listener:
            listener.step(loss, metrics={"largest": inputs.max()})

    def train(self, listener: StatsListener | None = None) -> None:
        for _ in range(STEPS):
            self.step(listener)

    def train_watched(self, lab: Lab) -> str:
        """Returns the run's id."""
        with lab.watch(self.model, self.optimizer) as listener:
            self.train(listener)
        return listener.run_id

    def state(self) -> dict[str, bytes]:
        """The bits of the weights and buffers. Draws from the generators show their state."""
        tensors = dict(self._inner.state_dict())
        tensors["the host's random state"] = torch.rand(8)
        tensors["the device's random state"] = torch.rand(8, device=self.device)
        return {name: as_array(tensor).tobytes() for name, tensor in tensors.items()}

    def verify(self, lab: Lab, run: str, sampled: list[int] = SAMPLED) -> None:
        """Holds what the server has of the run against what really happened."""
        losses = {step: loss.item() for step, loss in enumerate(self._losses)}
        require(lab.series(run, metrics.LOSS) == losses, "The stored losses are not the real ones.")
        skipped = [step for step, change in enumerate(self._seen["updates"]) if not change.any()]
        require((OVERFLOW in skipped) == self._scaler.is_enabled(), f"Steps {skipped} did nothing.")
        marked = list(lab.series(run, metrics.SKIPPED))
        require(marked == skipped, f"Steps {skipped} were skipped, and {marked} are marked so.")
        norms = lab.series(run, metrics.GRADIENT_NORM)
        require(set(norms) == set(losses) - set(skipped), f"Steps {[*norms]} have a gradient norm.")
        for step, norm in norms.items():
            expected = self._gradients[step].cpu().double().norm().item()
            lab.note_error(compare(f"The gradient norm of step {step}", norm, expected))
        for kind, tensors in self._seen.items():
            name = self._layer if kind == "activations" else f"{self._layer}.weight"
            history = lab.history(run, kind, name)
            require(list(history) == sampled, f"Steps {[*history]} have {kind}, not {sampled}.")
            for step, found in history.items():
                lab.note_error(compare_statistics(f"step {step}'s {kind}", found, tensors[step]))
        codes = [finding["code"] for finding in lab.get(run, "findings")["findings"]]
        require("non_finite" not in codes, "A NaN is reported in a healthy training.")


def require_unchanged(lab: Lab, make: Callable[[], Training]) -> None:
    """Trains with and without a listener. The ends must be the same, and the record right."""
    with deterministic():
        ends = []
        with control("this training"):
            for _ in range(2):
                (plain := make()).train()
                ends.append(plain.state())
        run = (watched := make()).train_watched(lab)
        end = watched.state()
    watched.verify(lab, run)
    if ends[0] != ends[1]:
        raise NotApplicable("Even with no listener, two trainings end differently here.")
    changed = [name for name in end if end[name] != ends[0][name]]
    require(not changed, f"The listener has changed {', '.join(changed)}.")


@contextmanager
def deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
