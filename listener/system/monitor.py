"""The figures that are taken by the clock. Their names are listed in ``reports.metrics``."""

import gc
import time
from contextlib import suppress

import psutil

from trainmon.listener.base.totals import Totals
from trainmon.listener.configuration import StatsUpdateConfiguration
from trainmon.listener.system.compiler import hide_from_compiler
from trainmon.listener.system.gpus import GpuMonitor


class SystemMonitor:
    """For one thread. It keeps its own counters, since psutil's are shared with the user."""

    def __init__(self, updates: StatsUpdateConfiguration, totals: Totals) -> None:
        self._updates, self._totals = updates, totals
        self._process = psutil.Process()
        self._gpus = GpuMonitor()
        self._collections, self._gc_time, self._gc_began = 0, 0.0, 0.0
        self._began = self._read_at = time.perf_counter()
        self._has_thinned = False
        self._counters = self._read_counters()
        if updates.garbage_collection:
            hide_from_compiler(self._on_collection)  # A collection may start in compiled code.
            gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        self._gpus.close()
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def read(self) -> dict[str, float]:
        """Rates are means since the last reading."""
        now, counters = time.perf_counter(), self._read_counters()
        elapsed = max(now - self._read_at, 1e-6)
        figures = {
            name: max(value - self._counters.get(name, 0), 0) / elapsed
            for name, value in counters.items()
        }
        self._read_at, self._counters = now, counters
        if self._updates.system:
            figures |= self._levels() | self._gpus.read(mps=self._totals.on_mps)
        if self._updates.garbage_collection:
            hide_from_compiler(self._on_collection)  # The compiler may have been loaded since.
            figures |= {"gc_collections": self._collections, "gc_time": self._gc_time}
        if self._updates.performance:
            figures |= self._performance(now)
        return figures

    def _on_collection(self, phase: str, _: dict[str, int]) -> None:
        if phase == "start":
            self._gc_began = time.perf_counter()
        elif self._gc_began:
            self._collections += 1
            self._gc_time += time.perf_counter() - self._gc_began

    def _read_counters(self) -> dict[str, float]:
        """Totals, under the name of their rate."""
        counters: dict[str, float] = {}
        if self._updates.performance:
            counters["steps_per_second"] = self._totals.steps
            counters["listener_recent_percent"] = 100 * self._totals.cost
            if self._totals.examples is not None:
                counters["examples_per_second"] = self._totals.examples
        if not self._updates.system:
            return counters
        counters["process_cpu"] = 100 * time.process_time()
        # Sandboxes hide some of these.
        with suppress(OSError, psutil.Error):
            cpu = psutil.cpu_times()
            busy = cpu.user + cpu.system + getattr(cpu, "nice", 0)
            counters["system_cpu"] = 100 * busy / (psutil.cpu_count() or 1)
        with suppress(OSError, RuntimeError, psutil.Error):
            if disk := psutil.disk_io_counters():
                counters |= {"disk_read": disk.read_bytes, "disk_write": disk.write_bytes}
        with suppress(OSError, psutil.Error):
            if net := psutil.net_io_counters():
                counters |= {"network_received": net.bytes_recv, "network_sent": net.bytes_sent}
        return counters

    def _levels(self) -> dict[str, float]:
        levels: dict[str, float] = {}
        with suppress(OSError, psutil.Error):
            memory = psutil.virtual_memory()
            levels["process_memory"] = self._process.memory_info().rss
            levels["system_memory"] = memory.total - memory.available
            levels["system_memory_percent"] = memory.percent
            levels["disk_used_percent"] = psutil.disk_usage(".").percent
        return levels

    def _performance(self, now: float) -> dict[str, float]:
        totals = self._totals
        self._has_thinned |= totals.detail_gap > 1
        return {
            "steps": totals.steps,
            **({} if totals.examples is None else {"examples": totals.examples}),
            "listener_time": totals.listener_time,
            "listener_background_time": totals.background,
            **({"listener_device_time": totals.device_time} if totals.device_time else {}),
            "listener_cost_percent": 100 * totals.cost / (now - self._began),
            "listener_budget_percent": 100 * self._updates.budget,
            **({"listener_detail_gap": totals.detail_gap} if self._has_thinned else {}),
        }
