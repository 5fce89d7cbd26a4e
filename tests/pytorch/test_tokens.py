"""Tokens and FLOPs, in hand-written language models."""

import time
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.listener.test_iterations import calls_in, calls_in_an_ordinary, make_step
from trainmon import StatsListener, StatsUpdateConfiguration
from trainmon.listener.pytorch.throughput.peaks import peak_of

VOCABULARY, WIDTH = 30, 16
TOKENS, PADDED = "trainmon/tokens", "trainmon/tokens_with_padding"


class Attention(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.qkv, self.out = style, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.style == "by hand":
            y = (q @ k.transpose(-1, -2)).softmax(-1) @ v
        elif self.style == "einsum":
            scores = torch.einsum("...id,...jd->...ij", q, k)
            y = torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    def __init__(self, style="fused", padding_idx=None):
        super().__init__()
        self.embed, self.place = (
            nn.Embedding(VOCABULARY, WIDTH, padding_idx),
            nn.Embedding(64, WIDTH),
        )
        self.blocks = nn.ModuleList(Attention(style) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight, self.reentrant = self.embed.weight, None

    def forward(self, idx, attention_mask=None):
        x = self.embed(idx) + self.place(torch.arange(idx.shape[1]))
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


class Encoder(nn.Module):
    """Its sequences are columns."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24)

    def forward(self, src, src_key_padding_mask=None):
        return self.layer(self.embed(src), src_key_padding_mask=src_key_padding_mask)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.first, self.rest = nn.Linear(WIDTH, WIDTH), nn.GRU(WIDTH, 12, batch_first=True)

    def forward(self, text):
        return self.rest(self.first(self.table[text]))[0]


@dataclass
class Batch:
    text: torch.Tensor
    attention_mask: torch.Tensor


class TakesBatch(Gpt):
    def forward(self, batch):
        return super().forward(batch.text if isinstance(batch, Batch) else batch["input_ids"])


def ids(rows=3, length=7):
    return torch.randint(1, VOCABULARY, (rows, length))


def padded(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return ids(*mask.shape) * mask, mask


def train(model, listen, batches, call=lambda model, batch: model(batch), **options):
    """``batches`` has the micro-batches of each step."""
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    listener = listen and listen(model, optimizer, **options)
    for step in batches:
        optimizer.zero_grad()
        for batch in step:
            (loss := call(model, batch).square().mean()).backward()
        optimizer.step()
        if listener:
            listener.step(loss)
    return listener


def read(server, listener, name):
    assert listener.flush(60)
    return dict(server.points(listener.run_id, name))


def flops_of(server, listener):
    seconds = read(server, listener, "trainmon/step_time")
    rates = read(server, listener, "trainmon/flops_per_second")
    return {step: rate * seconds[step] for step, rate in rates.items()}


def counted_by_torch(model, batch):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(batch).square().mean().backward()
    return counter.get_total_flops()


STYLES = {
    "a mask by position": (Gpt, lambda m, b: m(*b)),
    "a mask by keyword": (Gpt, lambda m, b: m(idx=b[0], attention_mask=b[1].long())),
    "a padding index": (lambda: Gpt(padding_idx=0), lambda m, b: m(b[0])),
    "eval mode": (lambda: Gpt().eval(), lambda m, b: m(*b)),
    "a dataclass": (TakesBatch, lambda m, b: m(Batch(*b))),
    "a dict": (TakesBatch, lambda m, b: m({"attention_mask": b[1], "input_ids": b[0]})),
    "torch's mask": (Encoder, lambda m, b: m(b[0].T, ~b[1])),
}


@pytest.mark.parametrize("style", STYLES)
def test_tokens_are_counted_with_and_without_padding_under_accumulation(server, listen, style):
    make, call = STYLES[style]
    lengths = [[[5, 2, 9], [4, 4]], [[8, 1, 3], [6, 7]], [[2, 2, 2], [9, 5]]]
    listener = train(make(), listen, [list(map(padded, step)) for step in lengths], call)
    assert read(server, listener, TOKENS) == {0: 24, 1: 49, 2: 69}
    assert read(server, listener, PADDED) == {0: 35, 1: 73, 2: 97}
    seconds = read(server, listener, "trainmon/step_time")
    rates = read(server, listener, "trainmon/tokens_per_second")
    assert [rates[step] * seconds[step] for step in range(3)] == pytest.approx([24, 25, 20])


def test_validation_takes_no_tokens_and_training_is_unchanged(server, listen):
    def call(model, batch):
        with torch.no_grad():
            model(ids(5))
        model.eval()(ids(6))
        return model.train()(batch)

    models = []
    for watcher in (None, listen):
        torch.manual_seed(0)
        models.append(Encoder())
        listener = train(models[-1], watcher, [[ids()] for _ in range(12)], call)
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    assert read(server, listener, TOKENS) == {step: 21 * (step + 1) for step in range(12)}
    assert read(server, listener, PADDED) == {}


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.columns = nn.ModuleList(nn.Embedding(VOCABULARY, 2) for _ in range(7))

    def forward(self, row):
        return torch.cat([table(row[:, at]) for at, table in enumerate(self.columns)], 1)


def test_categorical_columns_are_no_tokens(server, listen):
    listener = train(Tabular(), listen, [[ids(), ids()]] * 12)
    assert (
        read(server, listener, TOKENS) == read(server, listener, "trainmon/flops_per_second") == {}
    )


def test_a_model_without_tokens_runs_none_of_this_in_an_ordinary_step(listen):
    files = [file for file, _ in calls_in(make_step(2, listen))]
    assert not [file for file in files if "throughput" in file or file.endswith("core/tokens.py")]


def test_counting_tokens_adds_under_ten_python_calls_to_an_ordinary_step(listen):
    def calls(counts):
        model, batch = Gpt(), padded([5, 2, 7])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        updates = StatsUpdateConfiguration(reporting_frequency=1000, performance=counts)
        with listen(model, optimizer, updates=updates) as listener:

            def step():
                (loss := model(*batch).mean()).backward()
                optimizer.step()
                listener.step(loss)

            for _ in range(135):
                step()
            # Whether the writer thread has to be woken is a matter of timing.
            made = calls_in_an_ordinary(step)
            return Counter({call: n for call, n in made.items() if "threads" not in call[0]})

    counting, plain = calls(True), calls(False)
    assert 0 < counting.total() - plain.total() < 10, counting - plain


def frozen():
    model = Gpt()
    model.blocks[1].requires_grad_(False)
    return model


def checkpointed(reentrant):
    model = Gpt()
    model.reentrant = reentrant
    return model


MODELS = {
    "fused attention": Gpt,
    "attention by hand": lambda: Gpt("by hand"),
    "einsum": lambda: Gpt("einsum"),
    "a frozen block": frozen,
    "checkpointing": lambda: checkpointed(False),
    "reentrant checkpointing": lambda: checkpointed(True),
    "torch's transformer": Encoder,
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("kind", MODELS)
def test_flops_are_those_of_torchs_counter_at_any_batch_size_and_length(server, listen, kind):
    model, batches = MODELS[kind](), [[ids(3, 7)], [ids(2, 20), ids(4, 5)], [ids(9, 11)]]
    peak = StatsUpdateConfiguration(peak_flops=1e11)
    listener = train(model, listen, batches, updates=peak)
    found, mfu = flops_of(server, listener), read(server, listener, "trainmon/mfu")
    assert mfu[2] * 1e11 == pytest.approx(read(server, listener, "trainmon/flops_per_second")[2])
    listener.close()
    model.reentrant = None  # Recomputation is no work of the model's.
    expected = {step: sum(counted_by_torch(model, b) for b in batches[step]) for step in (1, 2)}
    # A recurrent layer's first state needs no gradient.
    assert found == pytest.approx(expected, rel=0.03 if kind == "recurrent" else 1e-6)


def test_a_compiled_model_has_exact_tokens_and_estimated_flops(server, listen):
    model, graphs = Gpt(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    listener = train(compiled, listen, [[ids()]] * 3)
    assert read(server, listener, TOKENS) == {0: 21, 1: 42, 2: 63}
    assert flops_of(server, listener)[2] == pytest.approx(counted_by_torch(model, ids()))
    assert "estimated" in server.get(f"runs/{listener.run_id}/overview")["notices"]["flops"]
    assert (len(graphs), read(server, listener, "trainmon/mfu")) == (1, {})


def test_given_tokens_and_flops_win_and_bad_ones_are_left_out(server, listen, caplog):
    model = Gpt()
    listener = listen(model, updates=StatsUpdateConfiguration(flops_per_token=1000))
    for tokens in (10, None, torch.tensor(5), -3, "many", 2.5, float("nan"), 0, 7.0):
        model(ids()).sum().backward()
        listener.step(1.0, tokens=tokens)
    assert read(server, listener, TOKENS) == {0: 10, 2: 15, 7: 15, 8: 22}
    assert read(server, listener, PADDED)[8] == 9 * 21
    assert flops_of(server, listener)[8] == pytest.approx(21_000)
    assert "'tokens' is not recorded" in caplog.text


def count(listener, steps):
    """Step N has N tokens."""
    with listener:
        for step in steps:
            listener.step(1.0, step=step, tokens=step)
    return listener


def totals(steps):
    return {step: step * (step + 1) / 2 for step in steps}


@pytest.mark.parametrize("same_machine", [True, False])
def test_tokens_go_on_after_a_resume_a_rollback_and_a_fork(
    server, listen, same_machine, monkeypatch, tmp_path
):
    run = count(listen(), range(4000)).run_id

    def move(name):
        if not same_machine:
            monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / name))

    move("second")
    resumed = count(listen(run_id=run), [*range(1001, 1030), *range(1010, 1040)])
    assert read(server, resumed, TOKENS) == totals(range(1040))
    move("third")
    count(listen(run_id=run), range(1040, 1045))
    fork = count(listen(fork_from=f"{run}@1042"), range(1042, 1050))
    assert read(server, fork, TOKENS) == totals(range(1050))


def test_tokens_go_on_without_a_server_and_over_steps_that_start_again(start_server):
    run = count(StatsListener(), range(50)).run_id
    count(StatsListener(run_id=run), range(30, 60))
    epochs = count(StatsListener(), [0, 1, 2, 3, 0, 1, 2, 3]).run_id
    server = start_server()
    expected = {run: totals(range(60)), epochs: {0: 6, 1: 7, 2: 9, 3: 12}}
    deadline = time.monotonic() + 60
    while (found := {id: dict(server.points(id, TOKENS)) for id in expected}) != expected:
        assert time.monotonic() < deadline, found
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA A10G", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_peak_is_not_that_of_a_device_with_a_similar_name(name, teraflops):
    assert peak_of(name) == (teraflops and teraflops * 1e12)
