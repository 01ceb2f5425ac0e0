"""Formulas compiled as small functions over a block that a product has just left in the cache.

Kernels call them by address, so a new activation compiles only its own few instructions.
"""

from functools import cache
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunn.backends.cpu.compiler import address_of, digest
from gpunn.backends.cpu.memory import I64, Pointer, instruction
from gpunn.backends.cpu.vector_math import broadcast, emit_formula
from gpunn.backends.cpu.vectors import emit_load, emit_store, register_of
from gpunn.expression import Formula


class Ending(NamedTuple):
    """Called as `f(p0, p1, p2, p3, scalars, rows, width, stride)`, where `width` fills whole registers."""

    formula: Formula
    reads: tuple[int | None, ...]  # for each input, its pointer's number, or None for the next scalar
    writes: tuple[int, ...]  # for each output, its pointer's number


_ENDINGS: dict[int, Ending] = {}


@intrinsic(prefer_literal=True)
def _evaluate(_: Any, key: Any, pointers: Any, scalars: Any, offset: Any, width: Any) -> Any:
    if not isinstance(key, types.IntegerLiteral):
        return None
    ending, kind = _ENDINGS[key.literal_value], register_of(scalars).llvm

    def emit(builder: Any, _: Any, packed: Any, numbers: Any, first: Any, count: Any) -> None:
        rows = [builder.gep(pointer, [first]) for pointer in cgutils.unpack_tuple(builder, packed)]
        constants = iter(
            [
                broadcast(builder, builder.load(builder.gep(numbers, [I64(index)])), kind.count)
                for index in range(ending.reads.count(None))
            ]
        )
        with cgutils.for_range_slice(builder, I64(0), count, I64(kind.count)) as (column, _):
            inputs = [
                next(constants)
                if read is None
                else emit_load(builder, builder.gep(rows[read], [column]), kind)
                for read in ending.reads
            ]
            for write, value in zip(
                ending.writes, emit_formula(builder, ending.formula, inputs), strict=True
            ):
                emit_store(builder, builder.gep(rows[write], [column]), value)

    return instruction(types.void, (key, pointers, scalars, types.int64, types.int64), emit)


@cache
def ending_address(ending: Ending, reals: Pointer) -> int:
    # The function closes over a number and not the formula, which would defeat Numba's disk cache.
    key = int(digest(ending), 16)
    _ENDINGS[key] = ending

    def block(p0: Any, p1: Any, p2: Any, p3: Any, scalars: Any, rows: int, width: int, stride: int) -> float:
        if width == stride:
            rows, width = 1, rows * width
        for row in range(rows):
            _evaluate(key, (p0, p1, p2, p3), scalars, row * stride, width)
        return 0.0

    block.__qualname__ += str(key)
    return address_of(block, *[reals] * 5, *[types.int64] * 3)
