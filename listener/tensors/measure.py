"""Measures tensors: on the host with NumPy and no copy, on a device with no wait."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainmon.listener.base.deferred import Deferred
from trainmon.listener.stats.statistics import Measurement, measure
from trainmon.listener.tensors import reductions
from trainmon.listener.tensors.device import fetch
from trainmon.listener.tensors.private import (
    dispatch_modes,
    is_profiling,
    numpy_view,
    to_dlpack,
    unobserved,
)
from trainmon.listener.tensors.reductions import BatchedReducer
from trainmon.reports.stats import TensorStats

__all__ = [
    "describe_tensor",
    "fetch",
    "gradient_norms",
    "on_host",
    "read",
    "read_all",
    "read_scalar",
    "read_vector",
]

try:
    from trainmon.listener.tensors import _norms
except ImportError:  # Installed without a C compiler.
    _norms = None  # type: ignore[assignment]

_ONLY_TENSOR = frozenset([Tensor])
_PLAIN = (Tensor, nn.Parameter)
_NUMPY_DTYPES = (torch.float32, torch.float64)
# Narrow dtypes are widened this many elements at a time, so that no whole copy is made.
PIECE = 1 << 20
# A float32 sum of squares in this range has neither overflowed nor lost its small terms.
_SOUND_SQUARES = 1e-25, 1e35


on_host: Callable[[Tensor], bool] = attrgetter("is_cpu")
"""Whether a tensor can be read without waiting for a device."""


def holds_data(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.numel() == 0)


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Detaches it. For a DTensor, returns this rank's shard: ops on the whole run collectives."""
    tensor = tensor.detach()
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard


def stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a tensor's stored values as real numbers, and how many zeros its layout omits."""
    tensor = local(tensor)
    size = tensor.numel()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values() if on_host(tensor) else reductions.merged_values(tensor)
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_quantized or hasattr(tensor, "__tensor_flatten__"):
        tensor = tensor.dequantize()
    return (tensor.abs() if tensor.is_complex() else tensor.resolve_neg()), size - tensor.numel()


def real_values(tensor: Tensor) -> tuple[Tensor, int]:
    """The same as ``stored_values``, but a plain float32 CPU tensor is returned undetached."""
    return (tensor, 0) if _is_viewable(tensor) else stored_values(tensor)


def read(tensor: Tensor, scale: Tensor | None = None) -> Deferred[Measurement]:
    """Measures ``tensor / scale`` as it is now. Only calling the result may wait for a device."""
    reducer = BatchedReducer()
    (reading,) = read_all([tensor], reducer, scale)
    reducer.send()
    return reading


def read_all(
    tensors: Sequence[Tensor], reducer: BatchedReducer, scale: Tensor | None = None
) -> list[Deferred[Measurement]]:
    """Measures each ``tensor / scale``. Results on a device come back when ``reducer`` is sent."""
    readings: dict[int, Deferred[Measurement]] = {}
    away: list[tuple[int, Tensor, int]] = []
    for at, tensor in enumerate(tensors):
        values, zeros = real_values(tensor)
        if on_host(values):
            readings[at] = Deferred.of(read_on_host(values, zeros, scale))
        else:
            away.append((at, values, zeros))
    if away:
        found = reducer.read([values for _, values, _ in away], scale)
        for (at, _, zeros), reading in zip(away, found, strict=True):
            readings[at] = reading.then(partial(_with_zeros, zeros)) if zeros else reading
    return [readings[at] for at in range(len(tensors))]


def _with_zeros(zeros: int, stored: Measurement) -> Measurement:
    return stored + Measurement.of_zeros(zeros)


def read_on_host(values: Tensor, zeros: int, scale: Tensor | None = None) -> Measurement:
    """Measures what ``real_values`` has returned, divided by ``scale``."""
    if not values.numel():
        return Measurement.of_zeros(zeros)
    if scale is not None:
        values = values.detach().to(torch.promote_types(values.dtype, torch.float32)) / scale.cpu()
    if values.dtype in _NUMPY_DTYPES:
        result = measure(numpy_view(values))
    else:
        wide = torch.float32 if values.is_floating_point() else torch.float64
        pieces = (numpy_view(piece.to(wide)) for piece in values.reshape(-1).split(PIECE))
        result = reduce(Measurement.__add__, map(measure, pieces))
    if zeros:
        result += Measurement.of_zeros(zeros)
    return result


def describe_tensor(name: str, tensor: Tensor, bins: int = 0) -> TensorStats:
    """This waits for the tensor's device."""
    return read(tensor)().to_stats(name, bins)


def read_scalar(tensor: Tensor, *, hidden: bool = False) -> float | Deferred[float]:
    """Raises ``ValueError`` unless it holds one real number."""
    if (is_profiling() or dispatch_modes()) and not hidden:
        with unobserved():
            return read_scalar(tensor, hidden=True)
    if tensor.numel() != 1 or tensor.is_complex():
        raise ValueError(f"expected one real number, not {tensor.numel():,} of {tensor.dtype}")
    if type(tensor) not in _PLAIN:
        tensor = local(tensor)
    if on_host(tensor):
        return float(tensor.item())
    return fetch(tensor).then(lambda copy: float(copy.item()))


def read_vector(tensor: Tensor) -> NDArray[Any] | Deferred[NDArray[Any]]:
    """Copies a small tensor of real numbers. Raises ``ValueError`` for any other."""
    with unobserved():
        if tensor.is_complex():
            raise ValueError(f"expected real numbers, not {tensor.dtype}")
        values = local(tensor).to_dense()
        if values.numel() != tensor.numel():
            raise ValueError("this rank has only a shard of it")
        return fetch(values)() if on_host(values) else fetch(values)


def to_python(tensor: Tensor) -> Any:
    """Like ``tolist``, but the wait for a device has a deadline."""
    return (tensor if on_host(tensor) else fetch(tensor)()).tolist()


def gradient_norms(gradients: Sequence[Tensor]) -> list[float] | Tensor:
    """The L2 norm of each: as a list if all are on the host, else as a tensor on a device."""
    if all(map(on_host, gradients)):
        if _norms and _ONLY_TENSOR.issuperset(map(type, gradients)):
            try:
                norms = list(map(_norms.float32_norm, map(to_dlpack, gradients)))
            except (BufferError, RuntimeError):  # A sparse gradient has no DLPack form.
                pass
            else:
                if None not in norms:
                    return norms  # type: ignore[return-value]
        return list(map(_host_norm, gradients))
    return reductions.norms([g if _is_plain(g) else stored_values(g)[0] for g in gradients])


def have_finite_gradients(parameters: list[Tensor]) -> bool:
    """Whether all their gradients are there, on the host and finite.

    It runs with cold CPU caches, where a plain loop costs less than ``map`` and ``sum``.
    """
    total = 0.0
    for parameter in parameters:
        gradient, norm = parameter.grad, None
        if _norms and type(gradient) is Tensor:
            try:  # noqa: SIM105
                norm = _norms.float32_norm(to_dlpack(gradient))
            except (BufferError, RuntimeError, TypeError):  # It is not dense.
                pass
        if norm is None:
            if gradient is None or not on_host(gradient):
                return False
            norm = _host_norm(gradient)
        total += norm
    return total < math.inf


def fetch_norms(norms: list[float] | Tensor) -> Deferred[list[float]]:
    """Starts a copy of what ``gradient_norms`` has returned."""
    if isinstance(norms, list):
        return Deferred.of(norms)
    return fetch(norms).then(np.ndarray.tolist)


def _is_viewable(tensor: Tensor) -> bool:
    """Whether NumPy can read it as it is."""
    return (
        tensor.dtype is torch.float32
        and type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and on_host(tensor)
        and not tensor.is_neg()
    )


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_complex()


def _host_norm(gradient: Tensor) -> float:
    if (
        gradient.dtype is torch.float32
        and type(gradient) is Tensor
        and gradient.layout is torch.strided
    ):
        values = numpy_view(gradient).ravel("K")
        squares = _squares(values)
    else:
        stored = stored_values(gradient)[0].reshape(-1)
        squares = sum(_squares(numpy_view(piece.float())) for piece in stored.split(PIECE))
        values = None
    if _SOUND_SQUARES[0] < squares < _SOUND_SQUARES[1] or math.isnan(squares):
        return math.sqrt(squares)
    if squares == 0 and values is not None and not values.any():
        return 0.0
    exact = read(gradient)()
    return math.inf if exact.inf else exact.l2


def _squares(values: NDArray[Any]) -> float:
    # `vdot` neither warns nor raises on an overflow, whatever the user's `np.seterr`.
    if len(values) <= PIECE:
        return float(np.vdot(values, values))
    return sum(_squares(values[at : at + PIECE]) for at in range(0, len(values), PIECE))
