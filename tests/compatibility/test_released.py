"""This version and the first release, in both directions."""

import shutil
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import trainmon
from tests.limits import odd_reports
from tests.limits.fuzzing import examples
from tests.support import wait_for
from tests.support.journals import journals, plain, sync, write_journal
from tests.support.proxy import faulty_proxy
from tests.support.reports import Writer, new_id
from tests.support.scripts import run_script
from tests.support.training import EVERY_STEP, mlp, one_step
from trainmon.importers import upload
from trainmon.importers.discovery import discover
from trainmon.importers.importer import Importer
from trainmon.importers.log_file import Options
from trainmon.listener.delivery.batch_sender import BatchSender
from trainmon.listener.delivery.errors import UndeliveredError
from trainmon.listener.delivery.journal import writer as journal_writer
from trainmon.listener.delivery.journal.stream import Stream
from trainmon.listener.delivery.transport import post_batch
from trainmon.reports.batch import Batch
from trainmon.reports.formats import Format, format_1
from trainmon.reports.lifecycle import EndReport
from trainmon.reports.media import TextReport
from trainmon.reports.packing import has_packed, pack

OLDER = "The server is older"
# Format 1 has no extra statistics, so a listener with these settings always has something newer.
UPDATES = EVERY_STEP.model_copy(
    update={"statistics": [trainmon.Statistic(name="size", label="Size", compute=len)]}
)


def upgraded(old_server, start_server, directory):
    """This version's server, on a copy of the old server's database."""
    directory.mkdir(exist_ok=True)
    with (
        closing(sqlite3.connect(old_server.dir / "trainmon.db")) as old,
        closing(sqlite3.connect(directory / "trainmon.db")) as copy,
    ):
        old.backup(copy)
    return start_server(directory)


def descriptions(data_dir):
    return [Stream.open(path).info for path in journals(data_dir)]


def unknown(server, run):
    return [each["report"] for each in server.get(f"runs/{run}/unknown", limit=1000)["reports"]]


def test_the_description_of_format_1_is_what_the_released_server_takes(old_server):
    schemas = old_server.api.get(f"{old_server.url}/openapi.json").json()["components"]["schemas"]
    assert Format.from_schema(schemas["Batch"], schemas) == format_1()


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(examples(3), phases=[Phase.generate])
@given(st.tuples(*(odd_reports.sent(odd_reports.model(name)) for name in odd_reports.REPORTS)))
def test_every_kind_of_report_can_be_cut_down_and_completed(
    old_server, server, tmp_path_factory, reports
):
    """This guards against a change to a field that format 1 already has."""
    batch = Batch.model_validate_json(odd_reports.body(new_id(), reports))
    data_dir, run, warnings = tmp_path_factory.mktemp("data"), batch.reports[0].run, []
    journal = write_journal(data_dir, [*map(plain, batch.reports)])

    def post_to_both(body):
        receipt = post_batch(old_server.api, body)
        post_batch(server.api, body)  # So this server has what it would have after an upgrade.
        return receipt

    sender = BatchSender(post_to_both, warn=warnings.append)
    list(sender.deliver_all(journal, 0))
    assert [OLDER in warning for warning in warnings] == [True], warnings
    assert (sync(data_dir, server.url).exit_code, journals(data_dir)) == (0, [])
    for one in (old_server, server):
        assert one.api.delete(f"runs/{run}").is_success


def test_a_listener_gives_the_old_server_its_run_and_warns_once(old_server, data_dir, caplog):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"name": "new", "config": {"lr": 0.1}, "updates": UPDATES, "url": old_server.url}
    with trainmon.StatsListener(model, optimizer, **options) as listener:
        for step in range(5):
            one_step(model, optimizer)
            listener.step(step)
        assert listener.flush(60)
    run = old_server.get(f"runs/{listener.run_id}")
    assert (run["name"], run["config"], run["status"]) == ("new", {"lr": 0.1}, "finished")
    assert old_server.points(run["id"], "loss", superseded=True) == [(n, n) for n in range(5)]
    sampled = old_server.get(f"runs/{run['id']}/tensors", kind="gradients", name="fc1.bias")
    assert sampled["steps"] == list(range(5))
    assert old_server.get(f"runs/{run['id']}/initialization")["model"]["num_params"] > 0
    assert [bool(info.remainder_of) for info in descriptions(data_dir)] == [True]
    warnings = [record.message for record in caplog.records if record.levelname != "INFO"]
    assert [OLDER in warning for warning in warnings] == [True]


def test_an_upgrade_and_a_sync_give_what_a_new_server_would_have_had(
    old_server, server, start_server, data_dir, tmp_path
):
    """Whatever today's listener sends beyond format 1 takes part, with no change to this test."""
    model, run = mlp(), new_id()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for steps in ([0, 1, 2, 3, 4, 5], [3, 4, 5, 6, 4, 5]):
        with trainmon.StatsListener(model, optimizer, run_id=run, updates=UPDATES) as listener:
            for step in steps:
                one_step(model, optimizer)
                listener.step(len(steps) + steps[0] - step, step=step)
                pair = [trainmon.Image([[step]], caption) for caption in "ab"]
                listener.log({"pair": pair, "rows": trainmon.Table({"a": [*steps]})}, step=step)
            listener.define_metric("loss", lower_is_better=False)
            listener.log_file(__file__)
            listener.alert("Done")
    direct = shutil.copytree(data_dir, tmp_path / "direct")
    assert sync(direct, server.url).exit_code == 0
    first = sync(data_dir, old_server.url)
    assert (first.exit_code, first.stderr.count(OLDER)) == (0, 1)
    with trainmon.Client(old_server.url) as client:
        assert [file.caption for file in client.run(run).media("image", "pair")[5].files] == ["a"]
    new = upgraded(old_server, start_server, tmp_path / "upgraded")
    assert sync(data_dir, new.url).exit_code == 0
    assert journals(data_dir) == []

    def answers(one):
        get = partial(one.get, kind="gradients")
        found = {path: one.get(f"runs/{run}/{path}") for path in ("findings", "initialization")}
        found["run"] = one.get(f"runs/{run}") | {"revision": None}
        found["workers"] = one.get(f"runs/{run}/workers")
        for attempt in found["workers"]["workers"][0]["attempts"]:
            attempt.pop("seen", None)
        found["loss"] = one.points(run, "loss"), one.points(run, "loss", superseded=True)
        found["tensor"] = get(f"runs/{run}/tensors", name="fc1.bias")
        found["histograms"] = get(f"runs/{run}/histograms", name="fc1.bias")
        found["grid"] = get(f"runs/{run}/tensors/grid", statistic="l2")
        found["extra"] = get(f"runs/{run}/tensors/grid", statistic="size")
        with trainmon.Client(one.url) as client:
            own = client.run(run)
            found["media"] = own.media("image", "pair"), own.media("table", "rows")
            found["annotations"] = own.files(), [*own.alerts()]
        return found

    assert answers(new) == answers(server)
    sizes = new.get(f"runs/{run}/tensors/grid", kind="gradients", statistic="size")
    assert sizes["values"] == [[each.numel()] * 6 for each in model.parameters()]


def test_a_new_field_in_every_report_costs_one_folder_and_harms_nothing_later(
    old_server, server, start_server, data_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr(journal_writer, "SEGMENT_BYTES", 5000)
    writer, requests = Writer(), []
    text = TextReport(**writer.envelope, name="note", text="hello")
    reports = [
        plain(writer.start(name="first", tags=["t"]), colour="red"),
        *(plain(writer.points([step], loss=step), colour="red") for step in range(200)),
        {"type": "hologram", **writer.envelope, "time": writer.tick()},
        plain(writer.sample(0, w=1), colour="red"),
        plain(text, time=writer.tick(), colour="red"),
        plain(writer.end(status="interrupted"), colour="red"),
    ]
    reports.insert(100, plain(writer.points([0], other=1)))
    write_journal(data_dir, reports)
    with faulty_proxy(old_server.url, requests.append) as url:
        for _ in range(2):
            done = sync(data_dir, url)
            assert (done.exit_code, done.stderr.count(OLDER)) == (0, 1), done.stderr
            assert "all that it can take" in done.stdout
    assert (len(requests), len(journals(data_dir))) == (3, 1)
    assert old_server.api.patch(
        f"runs/{writer.run}", json={"name": "edited", "tags": []}
    ).is_success

    def check(one):
        run = one.get(f"runs/{writer.run}")
        assert (run["name"], run["tags"], run["status"]) == ("edited", [], "interrupted")
        assert one.points(writer.run, "loss", superseded=True) == [(n, n) for n in range(200)]
        assert one.get(f"runs/{writer.run}/tensors", kind="parameters", name="w")["steps"] == [0]
        steps = one.get(f"runs/{writer.run}/media/steps", type="text", name="note")
        assert steps["steps"] == [0]

    check(old_server)
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    wrong = sync(copy, server.url)
    assert writer.run in str(wrong.exception)
    new = upgraded(old_server, start_server, tmp_path / "upgraded")
    for directory in (data_dir, copy):
        assert sync(directory, new.url).exit_code == 0
        assert journals(directory) == []
        check(new)
        assert unknown(new, writer.run) == reports[:100] + reports[101:]


def test_what_parsing_fills_in_again_leaves_nothing_behind(old_server, data_dir, monkeypatch):
    # This makes `caption` count as new. The unknown kind tells the sender that the server is old.
    monkeypatch.delitem(format_1().models["ImageReport"]["fields"], "caption")
    writer, warnings = Writer(), []
    image = {"type": "image", **writer.envelope, "time": 1, "name": "i", "data": "R0lGODlh"}
    sender = BatchSender(partial(post_batch, old_server.api), warn=warnings.append)

    def left_by(report):
        journal = write_journal(data_dir, [report])
        assert list(sender.deliver_all(journal, 0))
        assert journal.remove_if_delivered()
        return len(journals(data_dir))

    assert left_by({"type": "hologram", **writer.envelope}) == 1
    assert left_by(image | {"caption": ""}) == 1
    assert left_by(image | {"caption": "a cat"}) == 2
    assert len(warnings) == 1


def test_a_lost_answer_from_the_old_server_loses_no_newer_part(old_server, start_server, data_dir):
    writer = Writer()
    reports = [plain(writer.start(), colour="red"), plain(writer.end())]
    journal = write_journal(data_dir, reports)

    def post(body):
        post_batch(old_server.api, body)
        raise UndeliveredError("the answer is lost")

    with suppress(UndeliveredError):
        BatchSender(post).deliver(journal)
    assert len(journals(data_dir)) == 2
    # The upgraded server ingests both journals from its data directory by itself.
    new = upgraded(old_server, start_server, data_dir)
    wait_for(lambda: not journals(data_dir))
    assert unknown(new, writer.run) == reports[:1]
    assert new.get(f"runs/{writer.run}")["status"] == "finished"


def test_the_old_server_leaves_a_new_journal_in_its_directory_to_sync(old_server):
    writer = Writer()
    reports = [plain(writer.start(name="n"), colour="red"), plain(writer.end(), colour="red")]
    journal = write_journal(old_server.dir, reports)
    wait_for(lambda: journal.info.id in old_server.log.read_text())
    assert (journals(old_server.dir), journal.next) == ([journal.path], 0)
    assert sync(old_server.dir).exit_code == 0
    run = old_server.get(f"runs/{writer.run}")
    assert (run["name"], run["status"], len(journals(old_server.dir))) == ("n", "finished", 1)


def test_an_import_gives_the_old_server_what_it_can_take(
    old_server, data_dir, tmp_path, monkeypatch
):
    class NewerEnd(EndReport):
        colour: str = "red"

    monkeypatch.setattr(upload, "EndReport", NewerEnd)
    warnings = []
    importer = Importer(old_server.api, Options(new_id()), warnings.append)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("step,loss\n0,2\n1,1\n")
        run = importer.add(*discover(tmp_path / f"{name}.csv")).run
        assert old_server.points(run, "loss", superseded=True) == [(0, 2), (1, 1)]
        assert old_server.get(f"runs/{run}")["status"] == "finished"
    assert [OLDER in warning for warning in warnings] == [True]
    assert [info.url for info in descriptions(data_dir)] == [old_server.url] * 2


def test_the_old_server_gets_each_imported_point_once(old_server, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n0,2\n1,1\n")
    Importer(old_server.api, Options(new_id()), pytest.fail).add(*discover(tmp_path / "log.csv"))
    # It does not keep the count of each metric's points, which this kind of log needs.
    (tmp_path / "plots" / "metrics").mkdir(parents=True)
    (tmp_path / "plots" / "metrics" / "loss.tsv").write_text("step\tloss\n0\t2\n1\t1\n")
    importer = Importer(old_server.api, Options(new_id()), lambda message: None)
    first, again = (importer.add(discover(tmp_path)[0]) for _ in range(2))
    assert (first.points, again.run, again.changed) == (2, first.run, False)


def test_the_released_listener_its_journal_and_its_client_work_with_this_server(
    released, server, data_dir
):
    run = new_id()
    code = """
        import torch
        url, run_id = sys.argv[1:]
        model = torch.nn.Linear(2, 1)

        def train(steps, **options):
            with trainmon.StatsListener(model, config={"lr": 0.1}, **options) as listener:
                for _ in range(steps):
                    model(torch.ones(4, 2)).sum().backward()
                    listener.step(steps)
                if "url" in options:
                    assert listener.flush(60)

        train(3, run_id=run_id, url=url)
        train(2, run_id=run_id, url=url)
        train(2, run_id=f"{run_id}-offline")
        client = trainmon.Client(url)
        run = client.run(run_id)
        print(run.config, run.series("loss").values.tolist(), len(client.runs(search=run_id)))
        run.findings()
        """
    done = run_script(data_dir, code, server.url, run, **released)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "{'lr': 0.1} [3.0, 3.0, 3.0, 2.0, 2.0] 1\n"
    assert "refused" not in done.stderr
    offline = f"{run}-offline"
    assert (offline, 1) in [(i.run, i.format) for i in descriptions(data_dir)]
    assert sync(data_dir, server.url).exit_code == 0
    assert journals(data_dir) == []
    assert server.points(offline, "loss") == [(0, 2), (1, 2)]
    for id in (run, offline):
        assert (server.get(f"runs/{id}")["status"], unknown(server, id)) == ("finished", [])
        assert server.get(f"runs/{id}/tensors/names")["parameters"] == ["weight", "bias"]


def test_packed_samples_are_unpacked_when_an_older_server_takes_over(old_server, server, data_dir):
    writer, refused = Writer(), []
    payloads = [pack(writer.sample(step, w=step)) for step in range(3)]
    stream = Stream.open(write_journal(data_dir, [plain(writer.start())], payloads).path)

    def post(body):
        refused.extend([stream.next] * has_packed(body))
        return post_batch((old_server if stream.next else server).api, body)

    sender = BatchSender(post, batch_bytes=1)
    list(sender.deliver_all(stream, 5))
    found = old_server.get(f"runs/{writer.run}/tensors", kind="parameters", name="w")
    assert (found["mean"], refused, sender.refused) == ([0, 1, 2], [1], 0)
