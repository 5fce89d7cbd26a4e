import pytest

from tests.accelerators.stand_in import Accelerator, StandInBackend
from trainmon.selftest.lab import Lab


@pytest.fixture
def accelerator(monkeypatch):
    stand_in = Accelerator(monkeypatch)
    yield stand_in
    stand_in.stop()
    assert not stand_in.reads, stand_in.reads[0]


@pytest.fixture
def lab(accelerator, server, monkeypatch):
    """For the self-test's checks, on the stand-in."""
    return Lab(StandInBackend(accelerator, monkeypatch), server.url)
