"""The real ``pynvml``, over a stand-in for the driver's C library."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tests.accelerators.driver import Driver
from trainmon.listener.system.gpus import GpuMonitor
from trainmon.reports import metrics
from trainmon.selftest.checks.machine import nvml
from trainmon.selftest.outcomes import Failed


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", Driver())
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    return pynvml.nvmlLib


@pytest.fixture
def cuda(driver, monkeypatch):
    """torch sees two GPUs, and has memory on its second, which is NVML's third."""

    def stats(index):
        sizes = {"allocated_bytes": (100, 150), "reserved_bytes": (200, 250)}
        return {
            name: {"all": {"current": now * index, "peak": peak * index, "allocated": peak * index}}
            for name, (now, peak) in sizes.items()
        }

    properties = [SimpleNamespace(uuid="aaaa"), SimpleNamespace(uuid="cccc")]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    return properties


ALLOCATOR = {"gpu/1/allocated": 100, "gpu/1/reserved": 200, "gpu/1/peak_allocated": 150}


@pytest.mark.parametrize("missing", [set(), {"TemperatureV", "CurrentClocksEventReasons"}])
def test_the_gpu_in_use_is_found_by_its_uuid_with_new_and_old_drivers(driver, cuda, missing):
    driver.missing, driver.models = missing, [b"T4", b"A100", b"H100"]
    monitor = GpuMonitor()
    sensors = {
        "utilization": 30, "memory_used": 5 << 30, "memory_total": 80 << 30, "temperature": 61,
        "power": 250.5, "power_limit": 400,
        "throttled_by_power": 0, "throttled_by_heat": 0, "throttled_by_hardware": 0,
    }  # fmt: skip
    assert monitor.read() == ALLOCATOR | {f"gpu/1/{name}": v for name, v in sensors.items()}
    assert driver.users == 1
    monitor.close()
    assert driver.users == 0


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("SwPowerCap", ["power"]),
        ("HwPowerBrakeSlowdown", ["power"]),
        ("SwThermalSlowdown", ["heat"]),
        ("HwThermalSlowdown", ["heat"]),
        ("HwSlowdown", ["hardware"]),
        ("GpuIdle", []),
    ],
)
def test_throttling_is_put_down_to_its_cause(driver, cuda, reason, cause):
    driver.reasons = getattr(pynvml, f"nvmlClocksEventReason{reason}")
    figures = GpuMonitor().read()
    assert [n.split("_by_")[1] for n, on in figures.items() if "throttled" in n and on] == cause


def test_what_a_device_does_not_support_costs_no_other_figure(driver, cuda):
    driver.unsupported = {"UtilizationRates"}
    assert GpuMonitor().read().keys() == {f"gpu/1/{n}" for n in metrics.GPU if n != "utilization"}


@pytest.mark.parametrize("lacking", ["driver", "package"])
def test_without_nvml_the_allocators_figures_remain(driver, cuda, monkeypatch, lacking):
    if lacking == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    driver.unsupported = {"InitWithFlags"}
    monitor = GpuMonitor()
    assert monitor.read() == ALLOCATOR
    monitor.close()


def test_a_torch_without_uuids_goes_by_the_visible_devices(cuda):
    del cuda[1].uuid
    assert GpuMonitor().read()["gpu/1/utilization"] == 30


@pytest.mark.parametrize(
    ("visible", "mixed", "expected"),
    [
        ("2,0", False, [30, 10]),
        ("GPU-bb, GPU-aaaa", True, [20, 10]),
        ("1,-1,0", False, [20]),
        ("GPU-", False, []),
        ("", False, []),
        ("0", True, []),
    ],
)
def test_under_jax_a_gpu_is_matched_or_left_out(driver, monkeypatch, visible, mixed, expected):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    driver.models[0] = b"T4" if mixed else b"A100"
    assert [v for name, v in GpuMonitor().read().items() if "utilization" in name] == expected


def test_neither_cuda_nor_nvml_nor_metal_is_started_for_a_run_on_the_cpu(driver, monkeypatch):
    for module, name in ((torch.cuda, "_lazy_init"), (torch.mps, "current_allocated_memory")):
        monkeypatch.setattr(module, name, pytest.fail)
    assert (GpuMonitor().read(), driver.users) == ({}, 0)


def test_mps_gives_its_memory(monkeypatch):
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 7)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 9)
    assert GpuMonitor().read(mps=True) == {"gpu/0/allocated": 7, "gpu/0/reserved": 9}


def test_the_figures_reach_the_server(server, listen, cuda):
    listener = listen()
    listener.close()
    assert listener.flush(60)
    found = {m["name"]: m["last"] for m in server.get(f"runs/{listener.run_id}/system")["metrics"]}
    assert (found["gpu/1/power"], found["gpu/1/allocated"]) == (250.5, 100)


@pytest.mark.parametrize(
    ("uuid", "capacity", "complaint"),
    [("cccc", 79, None), ("cccc", 16, "memory_total"), ("dddd", 79, "no figure")],
)
def test_the_self_test_notices_figures_of_another_gpu_or_of_none(
    cuda, monkeypatch, uuid, capacity, complaint
):
    cuda[1].uuid, cuda[1].total_memory = uuid, capacity << 30
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: cuda[getattr(d, "index", d)])
    monkeypatch.setattr(torch, "ones", lambda size, **_: torch.empty(size, device="meta"))
    lab = SimpleNamespace(device=torch.device("cuda:1"), figures={})
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    with pytest.raises(Failed, match=complaint) if complaint else nullcontext():
        nvml(lab)
    assert lab.figures["allocated"] == 100
