"""Makes CPU tensors pass for those of an accelerator, and enforces an accelerator's rules.

The training thread must not read it. Nothing may use it during a graph capture, or in a forked
child, which it aborts as CUDA does. It can hang, and it counts the listener's ops and memory.
"""

import os
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

import trainmon.listener
from trainmon.listener.base.device_gate import gate
from trainmon.listener.pytorch.hooks import timeline
from trainmon.listener.tensors import device
from trainmon.selftest.backends import Backend

READS = (
    "item", "tolist", "numpy", "cpu", "__array__", "__dlpack__", "__bool__", "__float__",
    "__int__", "__index__", "__repr__", "__format__",
)  # fmt: skip
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LISTENER = trainmon.listener.__path__[0]
ABORTED = 134


class HostRead(AssertionError):
    pass


class Accelerator:
    """Its clock is simulated: work is queued with ``work``, and the host idles with ``idle``."""

    def __init__(self, monkeypatch):
        self.reads, self.copies = [], []
        self.host_time = self._free_at = 0.0
        self.keeps_up = True
        """Whether the training thread finds events done when it asks."""
        self.hangs = False
        """Events that are recorded from now on are never done, until this is False again."""
        self.capturing = False
        self.ops = self.held = 0
        """The ops that the listener has run, and the bytes of their results that are alive."""
        self._over = False
        self._thread, self._pid, self._storages = None, os.getpid(), weakref.WeakSet()
        self.Graph = _graph_class(self)
        device.watch_captures(self.Graph)
        for name in ("used", "_stuck"):
            monkeypatch.setattr(gate, name, getattr(gate, name))  # Restored after the test.
        monkeypatch.setattr(gate, "wait", self._waiting(gate.wait))
        monkeypatch.setattr(device, "is_accelerator", lambda _: True)
        monkeypatch.setattr(Tensor, "is_cpu", property(_has_arrived), raising=False)
        for name in READS:
            monkeypatch.setattr(Tensor, name, self._guarded(getattr(Tensor, name)), raising=False)
        monkeypatch.setattr(np, "from_dlpack", self._guarded(np.from_dlpack))
        monkeypatch.setattr(Tensor, "to", self._to(Tensor.to), raising=False)
        monkeypatch.setattr(device, "record_event", lambda _, timing=False: Event(self))
        monkeypatch.setattr(timeline, "_WITH_EVENTS", ("cpu",))
        monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: torch.get_rng_state(), False)
        # The listener hides from dispatch modes, and must not hide from this one.
        monkeypatch.setattr(_python_dispatch, "_disable_current_modes", nullcontext)

    def stop(self):
        """What outlives the test is no longer a device's."""
        self._over, self.hangs = True, False

    def work(self, seconds):
        self._free_at = self.reached_at() + seconds

    def idle(self, seconds):
        self.host_time += seconds

    def reached_at(self):
        return max(self._free_at, self.host_time)

    @property
    def training(self):
        return threading.get_ident() == self._thread

    @contextmanager
    def no_reads(self):
        """Reads raise. They are also listed, in case the error is swallowed."""
        self._thread = threading.get_ident()
        try:
            with _Waits(self):
                yield
        finally:
            self._thread = None

    @contextmanager
    def capture(self):
        graph = self.Graph()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    def replayed(self, work):
        """A replay calls no hook, so the listener is kept out as in a capture."""

        def replay():
            with self.capture():
                work()

        return replay

    def refuse(self, what):
        if self.training:
            self._list(what)
            raise HostRead(what)

    def use(self, what):
        """Every call into the device's runtime goes through here."""
        if self._over:
            return
        if os.getpid() != self._pid:
            os.write(2, f"{what} in a forked child\n".encode())
            os._exit(ABORTED)
        if self.capturing:
            self._list(f"{what} during a capture")

    def count(self, op, inputs, results):
        self.use(op)
        self.ops += 1
        for storage in set(_storages_in(results)) - set(_storages_in(inputs)):
            if storage not in self._storages:
                self._storages.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes()).atexit = False

    def _free(self, nbytes):
        self.held -= nbytes
        if os.getpid() != self._pid:  # During a capture it only goes back to torch's cache.
            self.use("freeing device memory")

    def _list(self, what):
        self.reads.append(f"{what}\n{''.join(traceback.format_stack(limit=12))}")

    def _waiting(self, wait):
        def waiting(is_done):
            if not is_done():
                self.refuse("a wait for an event")
            wait(is_done)

        return waiting

    def _guarded(self, read):
        def guarded(tensor, *args, **kwargs):
            if not _has_arrived(tensor):
                self.refuse(read.__name__)
                if _is_listeners():
                    self.use(read.__name__)
                    if self.hangs:
                        self._list(f"{read.__name__}, which would never return")
            return read(tensor, *args, **kwargs)

        return guarded

    def _to(self, to):
        def moved(tensor, *args, **kwargs):
            result = to(tensor, *args, **kwargs)
            if args[:1] == ("cpu",):
                if not kwargs.get("non_blocking"):
                    self.refuse("a blocking copy")
                self.use("a copy")
                weakref.finalize(result, self.use, "freeing pinned memory").atexit = False
                result.arrived = True
                callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
                by = next(code for code in callers if "device" not in Path(code.co_filename).stem)
                self.copies.append((by.co_name, result.numel()))
            return result

        return moved


class StandInBackend(Backend):
    """Gives the self-test's checks what they would get from CUDA."""

    def __init__(self, accelerator, monkeypatch):
        super().__init__(torch.device("cpu"))
        self._accelerator, self._monkeypatch = accelerator, monkeypatch

    @contextmanager
    def refusing_waits(self):
        try:
            with self._accelerator.no_reads():
                yield
        except HostRead as error:
            raise RuntimeError(f"a wait: {self._accelerator.reads.pop()}") from error

    def occupy(self):
        """The work ends when this thread waits for it, or has asked about it."""
        accelerator, thread, wait = self._accelerator, threading.get_ident(), gate.wait

        def waiting(is_done):
            if threading.get_ident() == thread and not is_done():
                accelerator.hangs = False
            wait(is_done)

        def is_done():
            busy, accelerator.hangs = accelerator.hangs, False
            return not busy

        self._monkeypatch.setattr(gate, "wait", waiting)
        accelerator.hangs = True
        return is_done

    def capture(self, work):
        # The dispatch mode sees the listener's ops.
        with self._accelerator.capture(), _Waits(self._accelerator):
            work()
        return self._accelerator.replayed(work)


def _has_arrived(tensor):
    return getattr(tensor, "arrived", False)


def _is_listeners():
    """Whether the nearest caller outside torch and this file is the listener."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((__file__, torch.__path__[0])) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(LISTENER)


def _storages_in(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]


def _graph_class(accelerator):
    class Graph:
        def capture_begin(self):
            accelerator.capturing = True

        def capture_end(self):
            accelerator.capturing = False

    return Graph


class Event:
    def __init__(self, accelerator):
        self._accelerator, self._time = accelerator, accelerator.reached_at()
        self._done, self._hangs = False, accelerator.hangs
        accelerator.use("recording an event")

    def __del__(self):
        self._accelerator.use("destroying an event")

    def query(self):
        self._accelerator.use("asking an event")
        if self._hangs and self._accelerator.hangs:
            return False
        self._done |= not self._accelerator.training
        return self._done or self._accelerator.keeps_up

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA raises unless both events are done"
        return 1000 * (end._time - self._time)


class _Waits(_python_dispatch.TorchDispatchMode):
    """Refuses the ops whose result, or its shape, the host has to read from a device."""

    def __init__(self, accelerator):
        super().__init__()
        self._accelerator = accelerator

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = op is aten._coalesce.default or WAITING_TAGS.intersection(op.tags)
        if waits:
            self._accelerator.refuse(str(op))
        results = op(*args, **(kwargs or {}))
        if _is_listeners():
            self._accelerator.count(op, (args, kwargs), results)
        return results
