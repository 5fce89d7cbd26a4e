"""What goes wrong on a device is found, and a healthy twin is left in peace."""

from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainmon.reports.executor import ExecutorConfiguration
from trainmon.selftest.lab import FLUSH_SECONDS, STEPS, Lab
from trainmon.selftest.models import Net
from trainmon.selftest.outcomes import Failed, NotApplicable, require
from trainmon.selftest.training import Training

BAD_STEP = 7
"""It is neither sampled nor audited."""
# No device has a pebibyte, so the request fails without taking memory from anyone.
_TOO_MUCH = 1 << 50


class _Root(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: Tensor, shift: float) -> Tensor:
        return torch.sqrt(self.linear(x).square() + shift)


class _Greedy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x.new_empty(_TOO_MUCH, dtype=torch.uint8)[0]


def nan(lab: Lab) -> None:
    """A NaN is reported with its step, and a replay names its op."""
    require(not _incidents(lab, "auto", None), "A NaN is reported in a healthy training.")
    for replay in ("auto", "on"):
        incidents = _incidents(lab, replay, BAD_STEP)
        steps = {incident["step"] for incident in incidents}
        require(steps == {BAD_STEP}, f"The NaN of step {BAD_STEP} has incidents at {[*steps]}.")
    lab.figures["op"] = op = incidents[-1]["origin"]["op"]
    require(op == "aten::sqrt", f"The replay blames {op}, and not aten::sqrt.")


def _incidents(lab: Lab, replay: Literal["auto", "on"], bad_step: int | None) -> Any:
    model = _Root().to(lab.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with lab.watch(model, optimizer, executor=ExecutorConfiguration(replay=replay)) as listener:
        for step in range(STEPS):
            optimizer.zero_grad()
            x = torch.randn(16, 8, device=lab.device)
            (loss := model(x, -1e6 if step == bad_step else 1.0).mean()).backward()
            optimizer.step()
            listener.step(loss)
    first = min((f.step for f in listener.findings if f.code == "non_finite"), default=None)
    require(first == bad_step, f"The NaN's step is {bad_step}, and the finding's is {first}.")
    return lab.get(listener.run_id, "incidents")["incidents"]


def audit(lab: Lab) -> None:
    """A softmax before a loss that expects logits is found. Without it there is no warning."""
    found = []
    for softmax in (True, False):
        run = Training(lab.device, partial(Net, softmax=softmax)).train_watched(lab)
        diagnosis = lab.get(run, "findings")
        require("double_softmax" in diagnosis["checked"], "The audit has not run.")
        found.append({f["code"]: f["message"] for f in diagnosis["findings"] if _warns(f)})
    lab.figures["rules_checked"] = len(diagnosis["checked"])
    require("double_softmax" in found[0], f"The planted bug is missed. Found: {found[0]}")
    require(not found[1], f"The healthy twin has warnings: {found[1]}")


def _warns(finding: dict[str, Any]) -> bool:
    return bool(finding["severity"] != "info")


def out_of_memory(lab: Lab) -> None:
    """The error reaches the user, the run says where it was raised, and training can go on."""
    x = torch.ones(1 << 16, 8, device=lab.device)
    try:
        _Greedy()(x)
    except RuntimeError as error:
        said = str(error)
    else:
        raise NotApplicable("This system promises any amount of memory.")
    if "memory" not in said:
        raise NotApplicable(f"This device refuses the size, and does not run out: {said}")
    model = nn.Sequential(nn.Linear(8, 8), _Greedy()).to(lab.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with suppress(RuntimeError), lab.watch(model, optimizer) as listener:
        listener.flush(FLUSH_SECONDS)
        model(x)
        raise Failed("The error has not reached the training loop.")
    require(lab.ending(listener.run_id) == "failed", "The run is not marked as failed.")
    reports = {each["name"]: each for each in lab.get(listener.run_id, "memory")["reports"]}
    require("out_of_memory" in reports, "The run has no breakdown of its memory.")
    report = reports["out_of_memory"]
    require(report["module"] == "1", f"Module `{report['module']}` is blamed, and not `1`.")
    devices = {group["device"] for group in report["largest"]}
    require(str(x.device) in devices, f"The largest tensors are on {devices}.")
    training = Training(lab.device)
    training.verify(lab, training.train_watched(lab))
