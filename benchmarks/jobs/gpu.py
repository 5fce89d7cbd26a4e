"""Times a GPT-2-shaped model on a GPU, with the code of ``trainmon selftest``."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainmon.selftest.backends import choose_backend
from trainmon.selftest.checks.slowdown import measure
from trainmon.selftest.lab import Lab


def compare(tool: str, folder: Path, device: str, url: str, **sizes: Any) -> dict[str, Any]:
    """The fields of a ``Slowdown``, and the device's name."""
    backend = choose_backend(device)
    found = measure(Lab(backend, url), **sizes)
    return asdict(found) | {"device": backend.describe().get("model", device)}
