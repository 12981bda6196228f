"""Vectors that fill the CPU's registers: one row of the data in each lane, or part of a matrix.

With AVX-512 float32 has sixteen lanes, and otherwise there are eight. Lanes never mix, so their
number changes no result. An array *of lanes* has them as its last axis, and is addressed by vector.
A *panel* is `PANEL_LINES` lines of an 8x8 square, which fill four registers in float32.
"""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from pmf_dask.kernels.layout import LANES
from pmf_dask.kernels.vectors import Vector, address_of, call, convert, shuffle, splat, transpose

_FEATURES = vars(config)["CPU_FEATURES"]  # what Numba was told to compile for, if anything
HAS_AVX512 = "+avx512f" in (
    binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
)
PANEL_LINES = LANES if HAS_AVX512 else LANES // 2
_INDICES = ir.VectorType(ir.IntType(32), 2 * LANES)


def lane_count(bits: int) -> int:
    return 2 * LANES if HAS_AVX512 and bits == 32 else LANES


def _lanes(array: Any) -> Vector:
    return Vector(array.dtype, lane_count(array.dtype.bitwidth))


def _panel(array: Any) -> Vector:
    return Vector(array.dtype, PANEL_LINES * LANES)


def _read(builder: Any, address: Any, vector: Vector) -> Any:
    return builder.load(builder.bitcast(address, vector.llvm.as_pointer()), align=4)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].type.count))
        parts = [
            shuffle(builder, a, b, lanes) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _slot(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    lanes = args[1].type(_lanes(signature.args[0]).lanes)
    return address_of(context, builder, signature, (args[0], builder.mul(args[1], lanes)))


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """How many lanes its precision has, as a constant."""
    return types.intp(array), lambda context, *_: context.get_constant(
        types.intp, _lanes(array).lanes
    )


@intrinsic
def get(_: Any, array: Any, slot: Any) -> Any:
    """One vector of an array of lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(builder, _slot(context, builder, signature, args), _lanes(array))

    return _lanes(array)(array, types.intp), emit


@intrinsic
def put(_: Any, array: Any, slot: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(builder, _slot(context, builder, signature, args), args[2])

    return types.void(array, types.intp, _lanes(array)), emit


@intrinsic
def load_wide(_: Any, like: Any, array: Any, offset: Any) -> Any:
    """Consecutive elements of any array, in the precision and with the lanes of `like`."""
    wanted = _lanes(like)
    stored = Vector(array.dtype, wanted.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[1]).data
        return convert(
            builder, _read(builder, builder.gep(data, [args[2]]), stored), stored, wanted
        )

    return wanted(like, array, types.intp), emit


@intrinsic
def everywhere(_: Any, array: Any, number: Any) -> Any:
    """A number in every lane, in the precision of `array`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return splat(builder, args[1], _lanes(array))

    return _lanes(array)(array, array.dtype), emit


@intrinsic
def into_lanes(_: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Eight columns, as vectors, of the rows that start at offset, offset + stride, ..."""
    vector = _lanes(array)
    columns = types.UniTuple(vector, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, rows = address_of(context, builder, signature, args), []
        for _ in range(vector.lanes):
            rows.append(_read(builder, address, Vector(array.dtype)))
            address = builder.gep(address, [args[2]])
        stacked = [_joined(builder, rows[row::LANES]) for row in range(LANES)]
        return context.make_tuple(builder, columns, transpose(builder, stacked))

    return columns(array, types.intp, types.intp), emit


@intrinsic
def out_of_lanes(_: Any, array: Any, offset: Any, stride: Any, columns: Any) -> Any:
    """The inverse of `into_lanes`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = address_of(context, builder, signature, args)
        stacked = transpose(builder, cgutils.unpack_tuple(builder, args[3]))
        for first in range(0, _lanes(array).lanes, LANES):
            for rows in stacked:
                lanes = list(range(first, first + LANES))
                _write(builder, address, shuffle(builder, rows, rows, lanes))
                address = builder.gep(address, [args[2]])

    return types.void(array, types.intp, types.intp, types.UniTuple(_lanes(array), LANES)), emit


@intrinsic
def get_eight(_: Any, array: Any, slot: Any) -> Any:
    """Consecutive vectors of an array of lanes."""
    vector = _lanes(array)
    vectors = types.UniTuple(vector, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _slot(context, builder, signature, args)
        places = (builder.gep(first, [args[1].type(k * vector.lanes)]) for k in range(LANES))
        return context.make_tuple(builder, vectors, [_read(builder, at, vector) for at in places])

    return vectors(array, types.intp), emit


@intrinsic
def panels_at_once(_: Any, array: Any) -> Any:
    """How many panels of its precision the registers can hold, as a constant."""
    count = (128 if HAS_AVX512 else 64) // array.dtype.bitwidth
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load_panel(_: Any, array: Any, offset: Any, is_wanted: Any) -> Any:
    """Its elements are consecutive. One that is not wanted is zeros."""
    panel = _panel(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros, before = ir.Constant(panel.llvm, None), builder.block
        with builder.if_then(args[2]):
            found = _read(builder, address_of(context, builder, signature, args), panel)
            inside = builder.block
        either = builder.phi(panel.llvm)
        either.add_incoming(zeros, before), either.add_incoming(found, inside)
        return either

    return panel(array, types.intp, types.boolean), emit


@intrinsic
def line_numbers(_: Any, array: Any) -> Any:
    """What `down` needs, made outside its loop. If LLVM saw constants it would reload them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _lanes(array).lanes == LANES:
            return ir.Constant(_panel(array).llvm, None)
        kind = ir.FunctionType(_INDICES, [_INDICES])
        pairs = (_INDICES([k] * LANES + [k + 1] * LANES) for k in range(0, LANES, 2))
        hidden = [builder.asm(kind, "", "=v,0", [pair], side_effect=False) for pair in pairs]
        return builder.bitcast(_joined(builder, hidden), _panel(array).llvm)

    return _panel(array)(array), emit


@intrinsic
def down(_: Any, array: Any, offset: Any, numbers: Any) -> Any:
    """The panel in which every column is the elements from `offset` on."""
    eight, wide = Vector(array.dtype), _lanes(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, signature, args)
        if wide == eight:
            each = (
                builder.load(builder.gep(address, [args[1].type(k)])) for k in range(PANEL_LINES)
            )
            return _joined(builder, [splat(builder, value, eight) for value in each])
        values, lines = _joined(builder, [_read(builder, address, eight)] * 2), []
        for first in range(0, LANES * LANES, wide.lanes):
            pair = shuffle(builder, args[2], args[2], list(range(first, first + wide.lanes)))
            picks = [values, builder.bitcast(pair, _INDICES)]
            lines.append(call(builder, "llvm.x86.avx512.permvar.sf.512", wide.llvm, picks))
        return _joined(builder, lines)

    return _panel(array)(array, types.intp, numbers), emit


@intrinsic
def across(_: Any, vector: Any) -> Any:
    """The panel in which every line is this vector of eight."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], [*range(LANES)] * PANEL_LINES)

    return _panel(vector)(vector), emit
