"""Says what `--quick` leaves out. What is left needs no browser, no Postgres and only PyTorch."""

from pathlib import Path

_TESTS = Path(__file__).parents[1]
# These are not even imported, since some of them load whole frameworks.
_SLOW_PATHS = (
    "benchmarks",
    "compatibility",
    "distributed",
    "frameworks",
    "limits",
    "operating",
    "pages",
    "diagnosis/test_demo.py",
    "diagnosis/test_zoo.py",
    "project/test_examples.py",
    "project/test_install.py",
    "shim/test_real_package.py",
    "spikes/test_frameworks.py",
    "team/test_deployed.py",
    "team/test_pages.py",
)
# These start many processes, compile models, or train one for each case.
_SLOW_PATHS += (
    "diagnosis/model",
    "launch",
    "shim",
    "spikes",
    "transfer",
    "why",
    "accelerators/test_gpu_figures.py",
    "accelerators/test_selftest.py",
    "accelerators/test_selftest_checks.py",
    "delivery/test_outages.py",
    "diagnosis/test_loops.py",
    "diagnosis/test_loss_function.py",
    "diagnosis/test_objective.py",
    "diagnosis/test_policy.py",
    "diagnosis/test_resume_mismatch.py",
    "diagnosis/test_schedule_misstepped.py",
    "diagnosis/test_training_data.py",
    "diagnosis/test_validation.py",
    "nan/test_replay.py",
    "profiling/test_harmless.py",
    "project/test_main_job.py",
    "pytorch/test_compiled.py",
)


def leaves_out_path(path):
    return any(path.is_relative_to(_TESTS / name) for name in _SLOW_PATHS)


def leaves_out_test(item):
    # The `database` and `any_server` fixtures ask for Postgres only once they have their parameter.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    needs = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    return bool(needs & {"browser", "postgres"})
