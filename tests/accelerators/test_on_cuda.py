import json

import pytest
import torch

from tests.support.scripts import run_command, run_script
from trainmon.selftest.plan import CHECKS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("name", [c.name for c in CHECKS if not c.name.startswith("slowdown")])
def test_the_check_passes(name, data_dir, tmp_path):
    options = ["--device=cuda", f"--only={name}", "--output=report.json"]
    done = run_command(data_dir, "selftest", *options, cwd=tmp_path, timeout=290, preloaded=())
    result = json.loads((tmp_path / "report.json").read_text())["checks"][-1]
    if result["outcome"] == "not applicable":
        pytest.skip(result["reason"])
    assert result["outcome"] == "passed", done.stdout + result["traceback"] + result["output"]


def test_a_run_on_the_cpu_leaves_cuda_unstarted(server, data_dir):
    script = """
        import torch
        model = torch.nn.Linear(2, 2)
        with trainmon.StatsListener(model) as listener:
            listener.step(model(torch.ones(1, 2)).sum())
        assert not torch.cuda.is_initialized()
    """
    done = run_script(data_dir, script, TRAINMON_URL=server.url)
    assert done.returncode == 0, done.stderr
