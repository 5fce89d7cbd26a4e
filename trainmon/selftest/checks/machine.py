"""The device, and the figures that its driver gives."""

import os
from importlib.util import find_spec

import torch

from trainmon.listener.stats.statistics import COMPILED
from trainmon.listener.system.gpus import GpuMonitor
from trainmon.listener.system.machine import describe_hardware
from trainmon.selftest.lab import Lab
from trainmon.selftest.outcomes import NotApplicable, require

_HELD = 1 << 26


def machine(lab: Lab) -> None:
    """The device computes."""
    lab.figures |= lab.backend.describe()
    cpu = describe_hardware().cpu_model
    lab.figures |= {"cpu": cpu, "cores": os.cpu_count(), "compiled_pass": COMPILED}
    require(torch.ones(3, device=lab.device).sum().item() == 3, "The device cannot add.")


def nvml(lab: Lab) -> None:
    """The driver's figures are those of the device in use, and agree with torch's."""
    if lab.device.type != "cuda" or torch.version.hip:
        raise NotApplicable("NVML knows only NVIDIA's GPUs.")
    if not find_spec("pynvml"):
        raise NotApplicable("NVML needs a package: pip install nvidia-ml-py")
    held, monitor = torch.ones(_HELD, dtype=torch.uint8, device=lab.device), GpuMonitor()
    try:
        allocated, everything = torch.cuda.memory_allocated(lab.device), monitor.read()
    finally:
        monitor.close()
    prefix = f"gpu/{lab.device.index}/"
    found = {k.removeprefix(prefix): v for k, v in everything.items() if k.startswith(prefix)}
    lab.figures |= found
    require(found.get("allocated") == allocated, f"torch has allocated {allocated} bytes.")
    capacity = torch.cuda.get_device_properties(lab.device).total_memory
    ranges = {
        "utilization": (0, 100),
        # The driver keeps some memory for itself, and for error correction.
        "memory_total": (0.8 * capacity, 1.25 * capacity),
        "memory_used": (held.nbytes, 1.25 * capacity),
        "temperature": (1, 120),
        "power": (1, 3000),
        "power_limit": (1, 3000),
    }
    # Not every device has every sensor.
    require(found.keys() & ranges.keys(), "NVML has given no figure for the device.")
    for name, (low, high) in ranges.items():
        require(low <= found.get(name, low) <= high, f"`{name}` is not in {low:g} to {high:g}.")
