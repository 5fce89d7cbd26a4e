"""Every later version must open what an earlier one wrote, whole. ``freeze.py`` writes it."""

import json
import lzma
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from tests.support import wait_for
from trainmon.reports.batch import AnyReport
from trainmon.storage.store import Store

# Named one by one, so that a folder that goes missing fails.
FORMATS = ["format-1", "format-2", "format-3", "format-4"]


@pytest.fixture(params=FORMATS)
def frozen(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def expected(frozen):
    return json.loads(lzma.decompress((frozen / "expected.json.xz").read_bytes()))


@pytest.fixture
def serve(start_server):
    # One run is still going, and must stay so however slow the test is.
    return lambda **options: start_server(TRAINMON_LOST_AFTER=3600, **options)


def part_of(found, wanted):
    """``found`` without the fields that ``wanted`` does not name, since answers may grow."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return {key: part_of(found[key], wanted[key]) for key in wanted.keys() & found.keys()}
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return [part_of(*pair) for pair in zip(found, wanted, strict=True)]
    return found


def check(server, expected, source):
    answers = [each for each in expected["answers"] if source in each["in"]]
    assert len(answers) > 40
    for each in answers:
        path, params, wanted = each["path"], each["params"], each["answer"]
        if "/media/" in path:
            (id,) = server.get(f"{path.rpartition('/')[0]}/steps", **params)["ids"]
            params = params | {"id": id}
        if "file" in wanted:
            found = {"file": server.api.get(path, params=params).content.hex()}
        else:
            found = server.get(path, **params)
        assert part_of(found, wanted) == wanted, (path, params)
    with closing(Store(server.env.get("TRAINMON_DB", str(server.dir / "trainmon.db")))) as store:
        for wanted in expected["unrouted"]:
            kind = type(TypeAdapter(AnyReport).validate_python(wanted))
            found = store.documents.latest(wanted["run"], kind).model_dump(mode="json")
            assert part_of(found, wanted) == wanted
    assert "Traceback" not in server.log.read_text()


def hand_over_journals(frozen, server):
    draft = shutil.copytree(frozen / "journals", server.dir / "arriving")
    journals = draft.rename(server.dir / "journals")
    wait_for(lambda: not any(journals.iterdir()))


def test_an_old_database_opens_whole_and_goes_on_where_it_was(frozen, expected, data_dir, serve):
    data_dir.mkdir()
    shutil.copy(frozen / "trainmon.db", data_dir)
    server = serve()
    assert server.api.get("runs").status_code == 401
    server.api.headers["Authorization"] = f"Bearer {expected['token']}"
    check(server, expected, "database")
    # It has all of them but the last report, and nothing may count twice.
    hand_over_journals(frozen, server)
    check(server, expected, "journals")


def test_old_journals_are_taken_in_whole(frozen, expected, serve):
    server = serve()
    hand_over_journals(frozen, server)
    check(server, expected, "journals")


def test_an_old_archive_is_restored_whole(frozen, expected, serve, postgres):
    server = serve(TRAINMON_DB=postgres.new_database())
    reply = server.api.post("archives", content=(frozen / "archive.zip").read_bytes())
    assert {run["outcome"] for run in reply.json()["runs"]} == {"restored"}, reply.text
    check(server, expected, "archive")
