"""Every way to install works from a copy that has no symlinks, no .git and no executable bits."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest

import bootstrap
from tests.support import wait_for
from tests.support.server import environment
from trainmon.listener.stats.statistics import COMPILED

ROOT = Path(__file__).parents[2]
SHIPPED = [
    *("trainmon", "app", "listener", "storage", "templates", "static", "alembic"),
    *("pyproject.toml", "setup.py", "README.md", "LICENSE"),
]
SCRIPT = """
import app, numpy, storage, sys, trainmon
assert app.MINE and storage.MINE and trainmon.__file__.startswith(sys.argv[1])
with trainmon.StatsListener(run_id="installed") as listener:
    listener.step(0.5, parameters={"w": numpy.float32([1, 3])})
"""
MEDIA_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
    "": "text/plain",
}
WRONG_MEDIA_TYPES = f"""
import mimetypes
for suffix in {[suffix for suffix in MEDIA_TYPES if suffix]}:
    mimetypes.add_type("text/plain", suffix)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def copy(tmp_path):
    """What a zip of the project unpacks to. A percent sign is special in Alembic's settings."""

    def left_out(folder, names):
        return [
            name
            for name in names
            if name.endswith(("__pycache__", ".so"))
            or Path(folder, name).is_symlink()
            or (folder == str(ROOT) and name not in SHIPPED)
        ]

    target = tmp_path / "a 100% copy"
    return shutil.copytree(ROOT, target, ignore=left_out, copy_function=shutil.copyfile)


@pytest.mark.parametrize("source", ["folder", "git", "editable"])
def test_an_install_records_a_run_and_serves_its_page(tmp_path, monkeypatch, copy, source):
    """It runs beside a user's own app.py and storage.py. Only the first has a C compiler."""
    home, work = tmp_path / "venv", tmp_path / "work"
    if source == "folder":
        requirement = [copy]
        (copy / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}").mkdir(
            parents=True
        )
        (next(copy.glob("build/*")) / "left_by_an_older_build.py").touch()
    else:
        monkeypatch.setenv("CC", "no-such-compiler")
        requirement = ["-e", copy]
    if source == "git":
        copy = copy.rename(tmp_path / "clone")
        git = ["git", "-C", copy, "-c", "user.name=t", "-c", "user.email=t@t"]
        for command in (["init"], ["add", "."], ["commit", "-m", "t"]):
            run(*git, *command)
        requirement = [f"git+{copy.as_uri()}"]
    # The dependencies are borrowed from this environment, and its trainmon is not.
    venv.create(home, symlinks=can_link(tmp_path))
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "-I"]
    run(home / "bin/python", "-m", "pip", "install", *options, *requirement, cwd=home)
    if source != "editable":
        installed = {path.name.split("-")[0] for path in packages.iterdir()}
        assert installed == {"trainmon", "borrowed.pth"}
    for name in ("_moments", "_norms", "_rows", "_steady"):
        assert any(packages.rglob(f"{name}*.so")) == (source == "folder" and COMPILED)

    work.mkdir()
    for name in ("app.py", "storage.py"):
        (work / name).write_text("MINE = True")
    there = {"cwd": work, "env": environment(tmp_path / "data", PYTHONPATH=work)}
    run(home / "bin/python", "-c", SCRIPT, copy if source == "editable" else packages, **there)
    with serving(home / "bin/trainmon", **there) as web:
        wait_for(lambda: web.get("/api/v1/runs/installed").json().get("summary"))
        query = {"kind": "parameters", "name": "w"}
        tensors = partial(web.get, "/api/v1/runs/installed/tensors", params=query)
        assert wait_for(lambda: tensors().json().get("std")) == [1]
        page = web.get("/runs/installed")
        assert "installed" in page.raise_for_status().text
        script = page.text.split('<script type="module" src="')[1].split('"')[0]
        assert web.get(page.url.join(script)).raise_for_status().text


def test_the_checkout_serves_its_own_files_whatever_the_systems_media_types(tmp_path, copy):
    """In the checkout's root, ./trainmon hides the installed package."""
    (copy / "static/js/only-in-the-copy.js").touch()
    (copy / "templates/runs.html").write_text("the copy's page")
    (tmp_path / "sitecustomize.py").write_text(WRONG_MEDIA_TYPES)
    env = environment(tmp_path / "data", PYTHONPATH=tmp_path)
    with serving(sys.executable, "-m", "trainmon", cwd=copy, env=env) as web:
        assert web.get("/").text == "the copy's page"
        for file in filter(Path.is_file, (copy / "static").rglob("*")):
            reply = web.get(f"/static/0/{file.relative_to(copy / 'static').as_posix()}")
            found = reply.raise_for_status().headers["Content-Type"].split(";")[0]
            assert found == MEDIA_TYPES[file.suffix], file


@contextmanager
def serving(*program, **options):
    command = [*program, "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, verify=False) as web:
                yield web
        finally:
            server.terminate()


def can_link(folder):
    """If not, prepares ``folder``/venv as bootstrap.py does."""
    try:
        (folder / "link").symlink_to(".")
    except OSError:
        (folder / "venv/lib64").mkdir(parents=True)
        return False
    return True


def test_bootstrap_makes_the_links_only_where_it_can(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "ROOT", copy)
    (copy / "trainmon/app").write_text("../app")  # as Git for Windows checked it out
    possible = can_link(tmp_path)
    with monkeypatch.context() as patch:

        def refuse(*arguments, **options):
            raise PermissionError

        patch.setattr(Path, "symlink_to", refuse)
        assert not bootstrap.make_links()
    for _ in range(2):
        assert bootstrap.make_links() == possible
        assert (copy / "trainmon/app/factory.py").exists() == possible


def test_no_symlink_is_committed(tmp_path):
    git = ["git", "-C", ROOT]
    if not (ROOT / ".git").exists():  # In a zip, look at what a first commit would hold.
        git += [f"--git-dir={tmp_path}", f"--work-tree={ROOT}"]
        run(*git, "init")
    names = run(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    assert "pyproject.toml" in names
    assert [name for name in names if name and (ROOT / name).is_symlink()] == []
