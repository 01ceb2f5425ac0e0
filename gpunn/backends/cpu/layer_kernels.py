"""The operations that touch a layer's weights.

Each kernel does one task of a table row `op`: one panel, from `first` to `last` along the row's extent.
It returns its share of the loss.
"""

from typing import Any

import numpy as np

from gpunn.backends.cpu.compiler import helper
from gpunn.backends.cpu.layout import panel_columns
from gpunn.backends.cpu.machine import TILE_ROWS, TILE_VECTORS, VECTOR_BYTES
from gpunn.backends.cpu.memory import call, on_stack
from gpunn.backends.cpu.product import transpose_square
from gpunn.backends.cpu.vectors import convert, dropout_mask, filled, keep_first, lanes, load, store, sum_of
from gpunn.backends.operations import Kind

ACCUMULATE = int(Kind.ACCUMULATE)
# An ending follows its product after this many rows, while they are still in the first-level cache.
STRIP_ROWS = 4 * TILE_ROWS
WIDEST_PANEL = TILE_VECTORS * VECTOR_BYTES // 4


@helper
def _zeros(room: Any) -> Any:
    for vector in range(TILE_VECTORS):
        store(room + vector * lanes(room), filled(room, 0))
    return room


def forward(op: Any, panel: int, first: int, last: int, thread: int) -> float:
    """Z = A_prev Wᵀ + b for these rows; in a hidden layer then A, the slope and dropout."""
    column, width = panel_columns(op.a, op.n_out, panel)
    w, stride, step = op.weights + column * (op.n_in + 1), op.stride, op.job.step
    for row in range(first, last, STRIP_ROWS):
        rows = min(STRIP_ROWS, last - row)
        a, slope = op.a + (row * stride + column), op.slope + (row * stride + column)
        a_in, biases = op.a_in + row * op.in_stride, w + op.n_in * width
        call(op.multiply, (a, stride, biases, 0, a_in, op.in_stride, 1, w, width, rows, op.n_in, width))
        if not op.ending:
            continue
        call(op.ending, (a, slope, a, a, a, rows, width, stride))
        if step.drop_below:
            key, layer, drop_below, keep_scale = step.key, op.layer, step.drop_below, step.keep_scale
            for i in range(rows):
                counter = (step.start + row + i) * op.n_out + column
                for j in range(0, width, lanes(a)):
                    mask, at = (
                        dropout_mask(a, counter + j, key, layer, drop_below) * keep_scale,
                        i * stride + j,
                    )
                    store(a + at, load(a + at) * mask)
                    store(slope + at, load(slope + at) * mask)
    return 0.0


def propagate(op: Any, panel: int, first: int, last: int, thread: int) -> float:
    """BP2 for these rows and this panel of the layer's inputs."""
    n_in, n_out, stride = op.n_in, op.n_out, op.in_stride
    column, width = panel_columns(op.a, n_in, panel)
    w, zeros = op.scratch + thread * op.scratch_size, _zeros(on_stack(op.a, WIDEST_PANEL))
    for out_panel in range((n_out - 1) // (TILE_VECTORS * lanes(w)) + 1):
        out_column, out_width = panel_columns(w, n_out, out_panel)
        source = op.weights + (out_column * (n_in + 1) + column * out_width)
        for i in range(0, width, lanes(w)):
            for j in range(0, out_width, lanes(w)):
                transpose_square(
                    w + ((out_column + j) * width + i), width, source + (i * out_width + j), out_width
                )
    for row in range(first, last, STRIP_ROWS):
        rows = min(STRIP_ROWS, last - row)
        result, slope = op.delta_in + (row * stride + column), op.slope_in + (row * stride + column)
        delta = op.delta + row * op.stride
        call(op.multiply, (result, stride, zeros, 0, delta, op.stride, 1, w, width, rows, n_out, width))
        for i in range(rows):
            for j in range(0, width, lanes(w)):
                at = i * stride + j  # δ must be 0 in the padding, so that the weights there stay 0
                store(result + at, keep_first(load(result + at) * load(slope + at), n_in - column - j, 0))
    return 0.0


@helper
def _descend(op: Any, g: Any, offset: int, count: int, is_bias: bool) -> None:
    step, scalars = op.job.step, on_stack(g, 6)
    squares, limit = op.job.gradient_squares, step.clip
    scalars[0] = limit / np.sqrt(squares) if squares > limit * limit else 1.0
    scalars[1], scalars[2] = step.rate, 0.0 if is_bias else step.decay
    scalars[3], scalars[4], scalars[5] = step.c0, step.c1, step.c2
    call(
        op.ending,
        (op.weights + offset, g, op.moment1 + offset, op.moment2 + offset, scalars, 1, count, count),
    )


def gradient(op: Any, panel: int, first: int, last: int, thread: int) -> float:
    """BP4 for these rows of Wᵀ, and BP3 for the row after the last.

    With an ending, each strip goes straight into the update and the gradient buffer is not touched.
    """
    n_in, step, l2 = op.n_in, op.job.step, op.job.step.l2
    column, width = panel_columns(op.a, op.n_out, panel)
    zeros, one = _zeros(on_stack(op.a, WIDEST_PANEL)), on_stack(op.a, 1)
    one[0], squares, row = 1, 0.0, first
    while row < last:
        is_bias = row == n_in
        rows = 1 if is_bias else min(STRIP_ROWS, min(last, n_in) - row)
        a, a_step = (one, 0) if is_bias else (op.a_in + row, op.in_stride)
        offset = column * (n_in + 1) + row * width
        g = op.scratch + thread * op.scratch_size if op.ending else op.gradient + offset
        start, start_stride = (g, width) if op.kind == ACCUMULATE else (zeros, 0)
        delta = op.delta + column
        call(
            op.multiply,
            (g, width, start, start_stride, a, 1, a_step, delta, op.stride, rows, step.rows, width),
        )
        if l2 != 0 and not is_bias:
            w, total = op.weights + offset, filled(g, 0)
            for i in range(0, rows * width, lanes(g)):
                store(g + i, load(g + i) + load(w + i) * l2)
                total = total + load(w + i) * load(w + i)
            squares += sum_of(total)
        if op.ending:
            _descend(op, g, offset, rows * width, is_bias)
        row += rows
    return 0.5 * l2 * squares


def update(op: Any, panel: int, first: int, last: int, thread: int) -> float:
    """Apply the gradient buffer to these rows of Wᵀ and b."""
    n_in = op.n_in
    column, width = panel_columns(op.a, op.n_out, panel)
    start = column * (n_in + 1)
    offset = start + first * width
    _descend(op, op.gradient + offset, offset, (min(last, n_in) - first) * width, False)
    if last > n_in:
        _descend(op, op.gradient + (start + n_in * width), start + n_in * width, width, True)
    return 0.0


def gradient_squares(op: Any, panel: int, first: int, last: int, thread: int) -> float:
    """Σ g² over these registers of the gradient buffer, in float64 so that it cannot overflow."""
    g = op.gradient
    total = convert(filled(g, 0), op.job.shift)
    for vector in range(first, last):
        wide = convert(load(g + vector * lanes(g)), total)
        total = total + wide * wide
    return sum_of(total)
