"""Reads and writes DLPack capsules, the way that array libraries hand each other memory."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbreplay._schema.field import bfloat16

CPU, CUDA, CUDA_MANAGED = 1, 2, 13

_BFLOAT = 4
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # In elements. Without, it is contiguous.
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_contents(capsule, b"dltensor"))


def export(
    owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype, device: tuple[int, int]
) -> Any:
    """A capsule that keeps `owner` alive for as long as its taker uses the memory.

    numpy writes it, for an array that it never reads, since its deleter is safe in any thread.
    """
    is_bfloat = dtype.kind == "V" and dtype.name == "bfloat16"
    if dtype.kind not in "biufc" and not is_bfloat:
        raise BufferError(f"DLPack has no {dtype}; use copy_to_host()")
    typestr = "<u2" if is_bfloat else dtype.str
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.code = _BFLOAT
    return capsule


def read(capsule: Any) -> tuple[int, tuple[int, ...], np.dtype, tuple[int, ...] | None]:
    """The address, shape, dtype and strides in bytes. They hold while the capsule lives."""
    tensor = _tensor_in(capsule)
    if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        dtype = bfloat16()
    elif tensor.code in _KINDS and tensor.lanes == 1 and tensor.bits % 8 == 0:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        raise TypeError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
    axes = range(tensor.ndim)
    strides = tuple(tensor.strides[i] * dtype.itemsize for i in axes) if tensor.strides else None
    return tensor.data + tensor.byte_offset, tuple(tensor.shape[i] for i in axes), dtype, strides
