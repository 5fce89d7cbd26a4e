"""What the listener measures on a device is right."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from trainmon.listener.tensors import reductions
from trainmon.listener.tensors.measure import describe_tensor, fetch_norms, gradient_norms
from trainmon.reports import metrics
from trainmon.selftest.lab import SAMPLED, STEPS, Lab
from trainmon.selftest.models import HEAD, Gpt, split_heads
from trainmon.selftest.outcomes import NotApplicable, require
from trainmon.selftest.reference import compare, compare_statistics, expected_statistics
from trainmon.selftest.training import Training

_PHASES = metrics.DATA_TIME, metrics.FORWARD_TIME, metrics.BACKWARD_TIME, metrics.OPTIMIZER_TIME
# Where a GPU multiplies float32 matrices as TF32, it keeps three digits.
_VITAL_TOLERANCE = 5e-3


def statistics(lab: Lab) -> None:
    """In a training, and for transposed tensors whose squares overflow and that need two pieces."""
    training = Training(lab.device)
    training.verify(lab, training.train_watched(lab))
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    columns = 4096 if lab.backend.miniature else reductions.BATCH // 2
    for dtype in dtypes if lab.device.type == "mps" else [*dtypes, torch.float64]:
        tensor = torch.randn(3, columns, device=lab.device, dtype=dtype).T
        tensor *= torch.finfo(dtype).max / (10 if dtype == torch.float16 else 1e5)
        [norm] = fetch_norms(gradient_norms([tensor]))()
        lab.note_error(compare(f"A norm in {dtype}", norm, expected_statistics(tensor)["l2"]))
        tensor[0, 0], tensor[-1, -1] = math.nan, math.inf
        found = describe_tensor("x", tensor).model_dump()
        lab.note_error(compare_statistics(f"a tensor of {dtype}", found, tensor))


def times(lab: Lab) -> None:
    """Each phase takes time, and together they fit in their step."""
    if lab.device.type not in ("cpu", "cuda"):
        raise NotApplicable("By default, phases are timed only on CUDA and on the CPU.")
    run = Training(lab.device).train_watched(lab)
    last = {name: lab.series(run, name).get(STEPS - 1) for name in (metrics.STEP_TIME, *_PHASES)}
    lab.figures |= {f"{k.split('/')[1]}_ms": v and round(1e3 * v, 3) for k, v in last.items()}
    require(None not in last.values(), "The last step lacks a time.")
    step, data, *phases = (seconds or 0.0 for seconds in last.values())
    require(min(phases) > 0 and data >= 0, "A phase has taken no time.")
    require(data + sum(phases) <= 1.001 * step, "The phases take longer than their step.")


def vital_signs(lab: Lab) -> None:
    """Those of a small mixture of experts agree with float64, and so does the loss to rounding."""
    training = Training(lab.device, partial(Gpt, mixed=True))
    layers = "blocks.1.attend", "blocks.1", "blocks.0.feed.router", "head"
    outputs = [training.outputs_of(layer) for layer in layers]
    run = training.train_watched(lab)
    for step in SAMPLED:
        expected = _vital_signs(*(each[step].cpu().double() for each in outputs))
        for (sign, layer), value in expected.items():
            found = _vital_sign(lab, run, "activations", sign, layer, step)
            what = f"`{sign}` of step {step}"
            lab.note_error(compare(what, found, value.item(), _VITAL_TOLERANCE))
    _rounding(lab)


def _vital_signs(
    projected: Tensor, residual: Tensor, scores: Tensor, logits: Tensor
) -> dict[tuple[str, str], Tensor]:
    query, key, _ = split_heads(projected)
    attention = query @ key.mT / math.sqrt(HEAD)
    attention = attention.masked_fill(torch.ones_like(attention).triu(1) > 0, -math.inf)
    load = scores.argmax(-1).flatten().bincount().max() / scores[..., 0].numel() * scores.shape[-1]
    return {
        ("attention_logit_max", "blocks.1"): attention.max(),
        ("attention_entropy", "blocks.1"): _entropy(attention),
        ("head_entropy", "blocks.1:head.1"): _entropy(attention[:, 1]),
        ("residual_rms", "blocks.1"): residual.square().mean().sqrt(),
        ("expert_load_max", "blocks.0.feed.router"): load,
        ("router_entropy", "blocks.0.feed.router"): _entropy(scores),
        ("output_log_sum_exp", "head"): logits.logsumexp(-1).mean(),
    }


def _entropy(logits: Tensor) -> Tensor:
    shares = logits.softmax(-1)
    return -shares.xlogy(shares).sum(-1).mean()


def _rounding(lab: Lab) -> None:
    """Every weight has the gradient 1, and only the small ones are moved by it."""
    model = nn.Linear(64, 1, bias=False).to(lab.device, torch.float16)
    nn.init.constant_(model.weight, 64)
    nn.init.constant_(model.weight[:, :16], 0.01)
    optimizer, before = torch.optim.SGD(model.parameters(), 1e-3), model.weight.detach().clone()
    with lab.watch(model, optimizer) as listener:
        (loss := model(torch.ones_like(before)).sum()).backward()
        optimizer.step()
        listener.step(loss)
    found = _vital_sign(lab, listener.run_id, "updates", "rounded_away", "weight", 0)
    lab.note_error(compare("`rounded_away`", found, (model.weight == before).float().mean().item()))


def _vital_sign(lab: Lab, run: str, kind: str, sign: str, layer: str, step: int) -> float:
    grid = lab.get(run, "tensors/grid", kind=kind, statistic=sign, compact=True)
    require(layer in grid["names"], f"`{sign}` is known for {grid['names']}, and not `{layer}`.")
    row = dict(zip(grid["steps"], grid["values"][grid["names"].index(layer)], strict=True))
    require(row.get(step) is not None, f"Step {step} has no `{sign}`.")
    return float(row[step])
