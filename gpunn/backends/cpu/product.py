"""The one matrix product of the CPU backend, in tiles that live in registers, and a transposition."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunn.backends.cpu.compiler import address_of
from gpunn.backends.cpu.machine import TILE_ROWS, TILE_VECTORS
from gpunn.backends.cpu.memory import I64, Pointer, call_llvm, instruction
from gpunn.backends.cpu.vector_math import broadcast, shuffle, type_suffix
from gpunn.backends.cpu.vectors import emit_load, emit_store, lanes, register_of

# So many rows of B stay in the second-level cache while every tile reads them.
DEPTH_BLOCK = 1024


def _emit_tile(builder: Any, kind: Any, rows: int, vectors: int, operands: tuple[Any, ...]) -> None:
    c, c_stride, start, start_stride, a, a_stride, a_step, b, b_stride, depth = operands

    def at(matrix: Any, stride: Any, row: Any, vector: int = 0) -> Any:
        return builder.gep(matrix, [builder.add(builder.mul(stride, row), I64(vector * kind.count))])

    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    initial = [emit_load(builder, at(start, start_stride, I64(i), j), kind) for i, j in cells]
    a_rows = [at(a, a_stride, I64(row)) for row in range(rows)]
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    k, sums = builder.phi(I64), [builder.phi(kind) for _ in cells]
    b_row = [emit_load(builder, at(b, b_stride, k, vector), kind) for vector in range(vectors)]
    results = []
    for row in range(rows):
        factor = broadcast(builder, builder.load(at(a_rows[row], a_step, k)), kind.count)
        for vector in range(vectors):
            terms = factor, b_row[vector], sums[row * vectors + vector]
            results.append(call_llvm(builder, f"llvm.fmuladd.{type_suffix(kind)}", kind, *terms))
    next_k = builder.add(k, I64(1))
    for phi, first, then in zip([k, *sums], [I64(0), *initial], [next_k, *results], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(then, loop)
    branch = builder.cbranch(builder.icmp_signed("<", next_k, depth), loop, after)
    _forbid_unrolling(builder.module, branch)
    builder.position_at_end(after)
    for (i, j), result in zip(cells, results, strict=True):
        emit_store(builder, at(c, c_stride, I64(i), j), result)


def _forbid_unrolling(module: Any, branch: Any) -> None:
    """Unrolled, the tiles take several times as long to compile and run no faster."""
    loop = module.add_metadata([str(len(module.metadata)), module.add_metadata(["llvm.loop.unroll.disable"])])
    loop.operands = (loop, loop.operands[1])  # a loop's metadata must begin with itself
    branch.set_metadata("llvm.loop", loop)


@intrinsic
def _tile(_: Any, rows: Any, vectors: Any, operands: Any) -> Any:
    """Branch to the code for a tile of this shape."""
    kind = register_of(operands[0]).llvm

    def emit(builder: Any, rows: Any, vectors: Any, packed: Any) -> None:
        values, end = tuple(cgutils.unpack_tuple(builder, packed)), builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(rows, I64(TILE_VECTORS)), vectors), end)
        for height in range(1, TILE_ROWS + 1):
            for width in range(1, TILE_VECTORS + 1):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(I64(height * TILE_VECTORS + width), builder.block)
                _emit_tile(builder, kind, height, width, values)
                builder.branch(end)
        builder.position_at_end(end)

    return instruction(types.void, (types.int64, types.int64, operands), emit)


def multiply(
    c: Any, c_stride: int, start: Any, start_stride: int,
    a: Any, a_stride: int, a_step: int, b: Any, b_stride: int,
    rows: int, depth: int, width: int,
) -> float:  # fmt: skip
    """C = start + A B, where A[i, k] is a[i * a_stride + k * a_step] and B is one panel wide at most.

    Each element is summed in the order of k, so the result does not depend on how rows are shared out.
    """
    vectors = width // lanes(c)
    for k in range(0, depth, DEPTH_BLOCK):
        part, row = min(DEPTH_BLOCK, depth - k), 0
        while row < rows:
            left = rows - row
            # The last two tiles share their rows evenly, because a very low tile waits on its own sums.
            height = TILE_ROWS if left >= 2 * TILE_ROWS else left if left <= TILE_ROWS else left >> 1
            _tile(
                height,
                vectors,
                (c + row * c_stride, c_stride, start + row * start_stride, start_stride,
                 a + (row * a_stride + k * a_step), a_stride, a_step, b + k * b_stride, b_stride, part),
            )  # fmt: skip
            row += height
        start, start_stride = c, c_stride
    return 0.0


def multiply_address(reals: Pointer) -> int:
    whole = types.int64
    return address_of(multiply, *(reals, whole) * 3, whole, reals, *(whole,) * 4)


@intrinsic
def transpose_square(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose a square that is one register wide."""
    kind = register_of(source).llvm
    size = kind.count

    def emit(builder: Any, to: Any, to_stride: Any, start: Any, stride: Any) -> None:
        rows = [
            emit_load(builder, builder.gep(start, [builder.mul(stride, I64(i))]), kind) for i in range(size)
        ]
        bit = 1
        while bit < size:  # exchange this bit of the row number with this bit of the lane number
            for i in (i for i in range(size) if not i & bit):
                low = [size + (lane ^ bit) if lane & bit else lane for lane in range(size)]
                high = [size + lane if lane & bit else lane | bit for lane in range(size)]
                rows[i], rows[i | bit] = (shuffle(builder, rows[i], rows[i | bit], p) for p in (low, high))
            bit *= 2
        for i, row in enumerate(rows):
            emit_store(builder, builder.gep(to, [builder.mul(to_stride, I64(i))]), row)

    return instruction(types.void, (target, types.int64, source, types.int64), emit)
