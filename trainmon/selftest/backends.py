"""All that the checks do differently from one kind of device to another."""

import subprocess
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from unittest import mock

import psutil
import torch

from trainmon.selftest.outcomes import NotApplicable
from trainmon.selftest.report import Figures


class Backend:
    """The CPU, or an accelerator other than CUDA's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.miniature = device.type == "cpu"
        """Whether sizes are tiny, and show only that the code runs."""
        self.compiler = "aot_eager" if self.miniature else "inductor"
        """On the CPU, Inductor needs a C++ compiler and much time."""

    def describe(self) -> Figures:
        return {"device": str(self.device)}

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def free_memory(self) -> int:
        """Apple's GPU shares the machine's memory."""
        return psutil.virtual_memory().available

    def has_bfloat16(self) -> bool:
        return True

    def refusing_waits(self) -> AbstractContextManager[None]:
        """Within it, a call that waits for the device raises."""
        raise self._needs_cuda("torch can detect a wait")

    def occupy(self) -> Callable[[], bool]:
        """Queues work for a good part of a second or more. The result says whether that is done."""
        raise self._needs_cuda("Work can be queued and timed")

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records ``work`` in a graph. The result replays it."""
        raise self._needs_cuda("Graphs are captured")

    def counting_replays(self) -> AbstractContextManager[Sized]:
        """Yields a list that gains an entry whenever a graph is replayed."""
        raise self._needs_cuda("The compiler captures graphs")

    def _needs_cuda(self, what: str) -> NotApplicable:
        return NotApplicable(f"{what} only on CUDA, and the device is {self.device.type}.")


class Cuda(Backend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", device.index or 0))
        if (index := self.device.index) >= (count := torch.cuda.device_count()):
            raise ValueError(f"There is no cuda:{index}. torch sees {count} CUDA devices.")
        # Graphs, events and waits all use the current device.
        torch.cuda.set_device(self.device)

    def describe(self) -> Figures:
        card = torch.cuda.get_device_properties(self.device)
        return super().describe() | {
            "model": card.name,
            "memory_gib": round(card.total_memory / 2**30, 1),
            "capability": f"{card.major}.{card.minor}",
            "devices": torch.cuda.device_count(),
            "driver": _driver_version(),
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        }

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def has_bfloat16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    @contextmanager
    def refusing_waits(self) -> Iterator[None]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def occupy(self) -> Callable[[], bool]:
        # 27 TFLOP in float32. They are few kernels, because a full queue makes the host wait.
        square, product = torch.ones(2, 4096, 4096, device=self.device)
        for _ in range(200):
            torch.mm(square, square, out=product)
        done = torch.cuda.Event()
        done.record()
        return done.query

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    @contextmanager
    def counting_replays(self) -> Iterator[Sized]:
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            yield replay.call_args_list


def choose_backend(device: str) -> Backend:
    """With an empty name, it is the first accelerator, or else the CPU."""
    present = (kind for kind in ("cuda", "mps") if torch.get_device_module(kind).is_available())
    chosen = torch.device(device or next(present, "cpu"))
    return Cuda(chosen) if chosen.type == "cuda" else Backend(chosen)


def _driver_version() -> str | None:
    """``nvidia-smi`` comes with the driver, so it needs no extra."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
        return answer.stdout.partition("\n")[0].strip()
    return None
