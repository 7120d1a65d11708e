"""Tensors that are stored as a modeled device stores them, and how they enter and leave an op."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from tdsl.ir.device import Device
from tdsl.ir.errors import DTypeError, OptionError, ScheduleError, ShapeError, WriteError
from tdsl.ir.records import record
from tdsl.ir.specs import Memory, TensorSpec, is_plain, l1_bytes_of, placed_on
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.tracing import Slot
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.signature import Placement
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.tiled import paging
from tdsl.schedule.targets import target_for


class DeviceTensor:
    """A tensor in a device's layout, made by `tdsl.to_device` or returned by an op."""

    def __init__(self, pages: np.ndarray[Any, Any], spec: TensorSpec, device: Device) -> None:
        if (pages.dtype, pages.shape) != paging.flat_form(spec) or not pages.flags.c_contiguous:
            raise ShapeError(f"these are not the pages of {spec}; use tdsl.to_device")
        self._pages, self._spec, self._device = pages, spec, device

    @property
    def spec(self) -> TensorSpec:
        """Its shape, dtype, layout and memory."""
        return self._spec

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        """Its logical shape, without padding."""
        return self._spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._spec.ndim

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or "bfloat8_b" or "bfloat4_b"."""
        return self._spec.dtype

    def numpy(self) -> np.ndarray[Any, Any]:
        """A new array of its values. Block floats come back exactly, as float32."""
        return paging.from_pages(self._pages, self._spec)

    def tobytes(self) -> bytes:
        """Its pages, in page order."""
        return self._pages.tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise OptionError("a DeviceTensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<DeviceTensor {self._spec} on {self._device.name}>"


def to_device(
    array: Any,
    device: Device | str,
    dtype: Any = None,
    layout: str = "tile",
    memory: Memory | None = None,
    *,
    pad_value: float = 0,
) -> DeviceTensor:
    """Copy an array, or another DeviceTensor, into a device's layout and memory.

    `dtype` converts as `astype` does, and may be "bfloat8_b" or "bfloat4_b". `pad_value` fills the
    padding of tile layout, which no op reads.
    """
    device = Device.named(device)
    if target_for(device).executor == "cuda":
        raise ScheduleError(f"{device.name} takes arrays as they are, through DLPack")
    if isinstance(array, DeviceTensor) and dtype is None:
        dtype = array.dtype
    values = arguments.as_array(array, "to_device: the array")
    values = arguments.cleaned(np.asarray(values), "to_device: the array")
    spec = TensorSpec(values.shape, values.dtype if dtype is None else dtype, layout, memory)
    if values.dtype.kind == "c" or getattr(spec.dtype, "kind", "") == "c":
        raise DTypeError("to_device: a device stores real numbers; send the two parts")
    spec = placed_on(spec, device)
    _check_room(spec, device)
    return DeviceTensor(paging.to_pages(values, spec, pad_value), spec, device)


def _check_room(spec: TensorSpec, device: Device) -> None:
    needed, room = l1_bytes_of(spec, device), device.l1_bytes - device.l1_reserved_bytes
    if needed > room:
        raise ScheduleError(
            f"to_device: {spec} needs {needed} bytes of a core's L1, and {device.name} has {room}; "
            "shard it over more cores, or keep it in DRAM with memory=tdsl.Memory()"
        )
    if target_for(device).is_modeled and spec.nbytes > device.dram_bytes:
        raise ScheduleError(
            f"to_device: {spec} is {spec.nbytes} bytes, and the DRAM of {device.name} holds "
            f"{device.dram_bytes}; use a narrower dtype"
        )


def is_stored(value: Any) -> bool:
    """Whether it stands for pages, and not for an array."""
    return isinstance(value, DeviceTensor) or (
        isinstance(value, TensorSpec) and not is_plain(value)
    )


def unwrap(given: Sequence[Any], owners: Sequence[str], chosen: Device | str) -> Sequence[Any]:
    """The leaves, with pages for each DeviceTensor. An op for the host runs where those are."""
    stored = list(map(is_stored, given))
    if not any(stored):
        return given
    device = Device.named(chosen)
    if _is_host(device):
        device = next((x.device for x in given if isinstance(x, DeviceTensor)), device)
    leaves = list(given)
    specs: list[TensorSpec | None] = [None] * len(given)
    for position, value in compress(enumerate(given), stored):
        if isinstance(value, DeviceTensor):
            _check_device(value, device, owners[position])
            leaves[position], value = value._pages, value.spec
        specs[position] = placed_on(value, device)
    return [Placement(device, tuple(specs)), *leaves[1:]]


def _is_host(device: Device) -> bool:
    return target_for(device).executor == "cpu"


def _check_device(tensor: DeviceTensor, device: Device, owner: str) -> None:
    if tensor.device != device and not (_is_host(tensor.device) and _is_host(device)):
        raise ScheduleError(
            f"{owner} is on {tensor.device.name}, but the op runs on {device.name}; "
            "move it with tdsl.to_device"
        )


def check_spec(value: Any, spec: TensorSpec, owner: str) -> None:
    """Raise unless `value` is a DeviceTensor of this dtype, layout and memory."""
    dtype = f"dtype={spec.dtype.name!r}, " * (getattr(value, "dtype", None) != spec.dtype)
    remedy = f"pass tdsl.to_device(..., {dtype}layout={spec.layout!r}, memory={spec.memory!r})"
    if not isinstance(value, DeviceTensor):
        raise DTypeError(f"{owner} is a {type(value).__name__}, not a DeviceTensor; {remedy}")
    if value.dtype.name != spec.dtype.name:
        raise DTypeError(f"{owner} has dtype {value.dtype}, not {spec.dtype}; {remedy}")
    if (value.spec.layout, value.spec.memory) != (spec.layout, spec.memory):
        raise ScheduleError(
            f"{owner} has {value.spec.layout} layout in {value.spec.memory}, not {spec.layout} "
            f"layout in {spec.memory}; {remedy}"
        )


@record(kw_only=True)
class DeviceWrites(Writes):
    """For a variant whose results are pages."""

    device: Device
    specs: Sequence[TensorSpec]

    def check_out(self, out: Any, results: Sequence[np.ndarray[Any, Any]]) -> None:
        targets = self.given(out)
        if len(targets) != len(results):
            raise ShapeError(
                f"{self.op} has {len(results)} results, but out= holds {len(targets)}; "
                "pass a tuple with a DeviceTensor for each"
            )
        for position, (target, spec) in enumerate(zip(targets, self.specs, strict=True)):
            name = f"{self.op}: out" + (f"[{position}]" if len(targets) > 1 else "")
            if isinstance(target, DeviceTensor) and target.shape != spec.shape:
                raise ShapeError(
                    f"{name} has shape {target.shape}, but the result has {spec.shape}; "
                    "pass a tensor of that shape"
                )
            check_spec(target, spec, name)
            _check_device(target, self.device, name)
            if any(target is earlier for earlier in targets[:position]):
                raise WriteError(f"{name} is given twice; pass separate tensors")

    def package(self, out: Any, results: Sequence[np.ndarray[Any, Any]]) -> Any:
        if out is None:
            pairs = zip(results, self.specs, strict=True)
            tensors = [DeviceTensor(pages, spec, self.device) for pages, spec in pairs]
        else:
            tensors = self.given(out)
            for tensor, pages in zip(tensors, results, strict=True):
                np.copyto(tensor._pages, pages)
        return nested.map_leaves(
            lambda leaf: tensors[leaf.position] if isinstance(leaf, Slot) else leaf, self.structure
        )
