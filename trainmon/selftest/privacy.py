"""Takes what identifies a person or a machine out of a result, which is meant to be sent to us."""

import platform
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import trainmon
from trainmon.listener.system.redaction import scrub_multiline, scrub_text
from trainmon.reports.users import login_name
from trainmon.selftest.report import Result

_LONGEST = 6000


def anonymous(result: Result) -> Result:
    texts = {name: _scrub(getattr(result, name)) for name in ("reason", "traceback", "output")}
    return result.model_copy(update=texts)


def _scrub(text: str) -> str:
    text = "\n".join(map(scrub_text, scrub_multiline(text).splitlines()))
    for folder, label in sorted(_folders().items(), key=lambda each: -len(each[0])):
        text = re.sub(rf"{re.escape(folder)}(?![\w-])", label, text)
    host = platform.node()
    names = (host, "<host>"), (host.partition(".")[0], "<host>"), (login_name(), "<user>")
    for name, label in names:
        if name:
            # An underscore ends a name too, as in the compiler's folder `torchinductor_USER`.
            word = rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_])"
            text = re.sub(word, label, text, flags=re.IGNORECASE)
    # It is cut last, because half of a secret would not be recognised.
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n[...]\n{text[-half:]}"


def _folders() -> dict[str, str]:
    folders = {Path.cwd(): "<cwd>", Path(tempfile.gettempdir()): "<tmp>"}
    with suppress(RuntimeError):  # A user id without an account has no home.
        folders[Path.home()] = "<home>"
    for each in (sys.prefix, sys.base_prefix, *filter(None, sys.path)):
        folders.setdefault(Path(each), "<python>")
    folders |= {Path(each): "<trainmon>" for each in trainmon.__path__}
    return {
        str(form): label
        for folder, label in folders.items()
        for form in (folder.absolute(), folder.resolve())
        if form != form.parent
    }
