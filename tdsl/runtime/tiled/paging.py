"""Copying arrays into pages and out of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.ir.dtypes import FLOAT32, UINT32
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.block_floats import decode, encode, exponent_of
from tdsl.ir.expr.expression import symbol
from tdsl.ir.specs import (
    EXPONENT_BYTES,
    FACE,
    TILE,
    BlockFloat,
    TensorSpec,
    page_element,
    physical_shape,
)

Array = np.ndarray[Any, Any]

_TILES_AT_ONCE = 64  # coding makes many temporary arrays, so it goes a piece at a time
_VALUE, _CODE, _SHARED = symbol("value", FLOAT32), symbol("code", UINT32), symbol("shared", UINT32)


def flat_form(spec: TensorSpec) -> tuple[np.dtype[Any], tuple[int]]:
    """The dtype and shape of the array that holds the pages."""
    element = page_element(spec)
    return element.numpy, (spec.nbytes // element.bytes,)


def to_pages(values: Array, spec: TensorSpec, pad_value: float) -> Array:
    if spec.layout != "tile":
        return values.astype(spec.dtype, order="C").reshape(-1)
    is_coded = isinstance(spec.dtype, BlockFloat)
    # Padding would raise the exponent that it shares with real values, so block floats have zeros.
    padded = np.zeros(spec.padded_shape, np.float32 if is_coded else spec.dtype)
    if pad_value and not is_coded:
        padded[...] = pad_value
    padded[_logical(spec)] = values
    height, width = physical_shape(spec)
    faces = padded.reshape(height // TILE, 2, FACE, width // TILE, 2, FACE)
    flat = faces.transpose(0, 3, 1, 4, 2, 5).reshape(-1)
    return _encoded(flat, spec.dtype) if is_coded else flat


def from_pages(pages: Array, spec: TensorSpec) -> Array:
    if spec.layout != "tile":
        return pages.reshape(spec.shape).copy()
    flat = _decoded(pages, spec.dtype) if isinstance(spec.dtype, BlockFloat) else pages
    height, width = physical_shape(spec)
    faces = flat.reshape(height // TILE, width // TILE, 2, 2, FACE, FACE)
    padded = faces.transpose(0, 2, 4, 1, 3, 5).reshape(spec.padded_shape)
    return padded[_logical(spec)].copy()


def _logical(spec: TensorSpec) -> tuple[Any, ...]:
    return *(0,) * (2 - spec.ndim), *map(slice, spec.shape), ...


def _encoded(flat: Array, dtype: BlockFloat) -> Array:
    rows = flat.reshape(-1, EXPONENT_BYTES, FACE)
    pages = np.empty((len(rows), dtype.tile_bytes), np.uint8)
    code = encode(_VALUE, _SHARED, dtype.bits)
    for start in range(0, len(rows), _TILES_AT_ONCE):
        values, piece = rows[start : start + _TILES_AT_ONCE], pages[start : start + _TILES_AT_ONCE]
        shared = evaluate(exponent_of(_VALUE), {_VALUE: values}).max(axis=-1, keepdims=True)
        codes = evaluate(code, {_VALUE: values, _SHARED: shared}).reshape(len(values), -1)
        piece[:, :EXPONENT_BYTES] = shared[..., 0]
        piece[:, EXPONENT_BYTES:] = (
            codes if dtype.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        )
    return pages.reshape(-1)


def _decoded(flat: Array, dtype: BlockFloat) -> Array:
    pages = flat.reshape(-1, dtype.tile_bytes)
    rows = np.empty((len(pages), EXPONENT_BYTES, FACE), np.float32)
    value = decode(_CODE, _SHARED, dtype.bits)
    for start in range(0, len(pages), _TILES_AT_ONCE):
        piece = pages[start : start + _TILES_AT_ONCE]
        shared, codes = piece[:, :EXPONENT_BYTES, None], piece[:, EXPONENT_BYTES:]
        if dtype.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        inputs = {_CODE: codes.reshape(-1, EXPONENT_BYTES, FACE), _SHARED: shared}
        rows[start : start + _TILES_AT_ONCE] = evaluate(value, inputs)
    return rows.reshape(-1)
