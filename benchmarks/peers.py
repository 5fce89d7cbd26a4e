"""The other trackers, in an environment of their own."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import platformdirs

PEERS = {
    "tensorboard": "TensorBoard",
    "wandb": "W&B",
    "mlflow": "MLflow",
    "aim": "Aim",
    "trackio": "Trackio",
    "traceml-ai": "TraceML",
}
"""Names on PyPI, and names in the results."""
VERSIONS = {
    "tensorboard": "2.22.0",
    "wandb": "0.32.0",
    "mlflow": "3.18.2",
    "aim": "3.29.1",
    "trackio": "0.47.0",
    "traceml-ai": "0.5.0",
}
WITH_SCALARS = ("tensorboard", "wandb", "mlflow", "aim", "trackio")
WITH_PHASES = ("traceml-ai",)
WITH_HISTOGRAMS = ("tensorboard", "wandb", "aim", "trackio")
WITH_SERVER = ("tensorboard", "mlflow", "aim", "trackio")

CACHE = platformdirs.user_cache_path("trainmon", False)
PYTHON = CACHE / "peers" / "bin" / "python"

_SILENCE = {
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "TRACKIO_RECORD_PROVENANCE": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def install(torch_version: str) -> None:
    """Installs the peers from PyPI, unless these versions are there already."""
    torch = f"torch=={torch_version}"
    wanted = [torch, "httpx", "psutil", *(f"{name}=={pin}" for name, pin in VERSIONS.items())]
    receipt = CACHE / "peers" / "installed.txt"
    if receipt.exists() and receipt.read_text().split() == wanted:
        return
    print(f"Installing the peers in {receipt.parent}", file=sys.stderr)
    venv.create(receipt.parent, symlinks=True, with_pip=True)
    # torch goes first, so that no peer chooses another.
    for requirements in ([torch], wanted):
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *requirements], check=True)
    receipt.write_text("\n".join(wanted))


def environment(home: Path) -> dict[str, str]:
    """Switches off telemetry, and hides the user's logins and tracking servers from the peers."""
    return {"PATH": f"{PYTHON.parent}{os.pathsep}{os.defpath}", "HOME": str(home), **_SILENCE}
