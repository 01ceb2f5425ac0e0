"""A program as rows of the table: each operation's kernel, its formulas, and how its work is cut up."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numba
import numpy as np

from gpunn import math
from gpunn.backends.cpu import data_kernels, layer_kernels
from gpunn.backends.cpu.compiler import address_of
from gpunn.backends.cpu.endings import Ending, ending_address
from gpunn.backends.cpu.layout import Layout, round_up
from gpunn.backends.cpu.machine import TILE_ROWS
from gpunn.backends.cpu.memory import Pointer
from gpunn.backends.cpu.product import multiply_address, multiply_transposed_address
from gpunn.backends.cpu.table import operation_struct
from gpunn.backends.cpu.team import compile_team
from gpunn.backends.operations import Kind, Operation, Program
from gpunn.expression import record
from gpunn.formulas.updates import Rule

FINISH_FORWARD, FINISH_PROPAGATE = -1, -2  # these join the halves of an operation that is cut in two
KERNELS = {
    Kind.GATHER: data_kernels.gather,
    Kind.FORWARD: layer_kernels.forward,
    FINISH_FORWARD: layer_kernels.finish_forward,
    FINISH_PROPAGATE: layer_kernels.finish_propagate,
    Kind.OUTPUT: data_kernels.output,
    Kind.OUTPUT_ERROR: data_kernels.output_error,
    Kind.PROPAGATE: layer_kernels.propagate,
    Kind.GRADIENT: layer_kernels.gradient,
    Kind.ACCUMULATE: layer_kernels.gradient,
    Kind.CLIP: layer_kernels.gradient_squares,
    Kind.UPDATE: layer_kernels.update,
}
# What one element costs, in multiply-adds of a product.
LOAD_COST, COPY_COST, FORMULA_COST = 8, 16, 24
# A task of BP2 transposes its weights first, which so many rows repay.
TRANSPOSITION_ROWS = 256
# Threads that share one panel pass its weights back and forth in every step, which so many rows repay.
PANEL_SHARING_ROWS = 96
# The arrays are W, the new gradient and the gradient buffer. `add` is 1 to accumulate.
KEEP_GRADIENT = Ending(
    record(lambda w, g, old, l2, add: g + l2 * w + math.where(add > 0, old, 0), 5),
    (0, 1, 2, None, None),
    (2,),
)


@cache
def _update_ending(rule: Rule, fused: bool) -> Ending:
    """The arrays are W, the gradient and the moments. Fused, it adds the L2 term; alone, it may clip."""

    def update(w: Any, g: Any, l2: Any, clip_factor: Any, *rest: Any) -> tuple[Any, ...]:
        return rule.formula(w, g + l2 * w if fused else g * clip_factor, *rest)

    moments = (2, 3)[: rule.moments]
    return Ending(record(update, rule.formula.inputs + 2), (0, 1, *[None] * 7, *moments), (0, *moments))


@cache
def _kernel_addresses(real: Any, stored: Any) -> dict[int, int]:
    """All at once, with the team's loops, so that no later shape has anything to compile."""
    compile_team()
    structs = {kind: operation_struct(real, stored if kind == Kind.GATHER else real) for kind in KERNELS}
    return {kind: address_of(kernel, structs[kind], *[numba.int64] * 4) for kind, kernel in KERNELS.items()}


class Planner:
    def __init__(self, layout: Layout, program: Program, rule: Rule, stored: np.dtype) -> None:
        self.layout, self.program, self.rule, self.stored = layout, program, rule, stored
        self.architecture = layout.architecture
        self.reals = Pointer(numba.from_dtype(self.architecture.dtype))
        self.learns = program.has(Kind.GRADIENT) or program.has(Kind.ACCUMULATE)

    def rows(self) -> Iterator[tuple[dict[str, int], bool]]:
        """Each row's fields that do not depend on buffers, and whether it uses the gradient buffer."""
        kernels = _kernel_addresses(self.reals.dtype, numba.from_dtype(self.stored))
        pending, previous = list(self.program.operations), None
        while pending:
            kind, layer = pending.pop(0)
            fused = kind == Kind.GRADIENT and pending[:1] == [Operation(Kind.UPDATE, layer)]
            if fused:
                pending.pop(0)
            row = {
                "kind": kind,
                "layer": layer,
                "kernel": kernels[kind],
                "option": self._option(kind, layer, previous),
            }
            row |= self._formulas(kind, layer, fused) | self._work(kind, layer)
            if row["half"] and (
                finish := {Kind.FORWARD: FINISH_FORWARD, Kind.PROPAGATE: FINISH_PROPAGATE}.get(kind)
            ):
                yield row | {"ending": 0}, False
                row |= {"kernel": kernels[finish]} | {"base_cost": 0} | self._work(finish, layer)
            yield row, kind >= Kind.GRADIENT and not fused
            previous = kind

    def _option(self, kind: Kind, layer: int, previous: Kind | None) -> bool:
        if kind == Kind.GATHER:
            return not self.learns and self.stored == self.architecture.dtype
        if kind == Kind.FORWARD:
            return layer == 1 and not self.program.has(Kind.OUTPUT_ERROR)
        return self.architecture.head.softmax and previous == Kind.FORWARD

    def _formulas(self, kind: Kind, layer: int, fused: bool) -> dict[str, int]:
        activation, head, ending = self.architecture.activation, self.architecture.head, None
        if kind in (Kind.GRADIENT, Kind.ACCUMULATE):
            ending = _update_ending(self.rule, True) if fused else KEEP_GRADIENT
            return {"multiply": multiply_transposed_address(ending, self.reals)}
        match kind:
            case Kind.FORWARD if layer < self.architecture.depth and self.learns:
                ending = Ending(activation.value_and_slope, (0,), (0, 1))
            case Kind.FORWARD if layer < self.architecture.depth:
                ending = Ending(activation.value, (0,), (0,))
            case Kind.OUTPUT:
                ending = Ending(head.output, (0,), (0,))
            case Kind.OUTPUT_ERROR:
                ending = Ending(head.cost_and_error, (0, 1), (2, 1))
            case Kind.UPDATE:
                ending = _update_ending(self.rule, False)
        return {
            "multiply": multiply_address(self.reals),
            "ending": ending_address(ending, self.reals) if ending else 0,
        }

    def cut(self, kind: int, layer: int) -> int:
        """Where an operation's sums are cut in two, or 0. Each half of the threads takes one part.

        BP2 is cut by the layer's outputs, as the other operations are shared, so weights stay on their core.
        """
        if kind in (Kind.PROPAGATE, FINISH_PROPAGATE):
            return round_up(self.architecture.sizes[layer] // 2, self.layout.lanes) * (
                self.layout.panels(layer) > 1
            )
        reads_inputs = kind in (Kind.GATHER, Kind.FORWARD, Kind.GRADIENT, Kind.ACCUMULATE) and layer <= 1
        return self.layout.half if reads_inputs and self.learns else 0

    def _work(self, kind: int, layer: int) -> dict[str, int]:
        layout, sizes, half = self.layout, self.architecture.sizes, self.cut(kind, layer)
        halves = 2 if half and kind != FINISH_PROPAGATE else 1
        work = {"half": half, "panels": halves, "shortfall": 0, "least_block": 4 * TILE_ROWS, "least_rows": 0}
        if kind == Kind.GATHER:
            return work | {"cost": (half or layout.padded[0]) * COPY_COST}
        if kind in (FINISH_FORWARD, Kind.OUTPUT, Kind.OUTPUT_ERROR):
            return work | {"cost": layout.padded[layer] * 4 * FORMULA_COST}
        if kind == Kind.CLIP:
            return work | {"extent": layout.offsets[-1] // layout.lanes, "cost": layout.lanes * COPY_COST}
        side = layer - 1 if kind in (Kind.PROPAGATE, FINISH_PROPAGATE) else layer
        width = layout.padded[side] // layout.panels(side)
        work["panels"] *= layout.panels(side)
        work["shortfall"] = (
            -layout.padded[side] % layout.panel * 64 // layout.panel * (halves == 1 < work["panels"])
        )
        work["least_rows"] = PANEL_SHARING_ROWS if self.learns and work["panels"] == 1 else 0
        if kind == FINISH_PROPAGATE:
            return work | {"cost": width * FORMULA_COST}
        if kind in (Kind.FORWARD, Kind.PROPAGATE):
            depth = half or sizes[layer if kind == Kind.PROPAGATE else layer - 1]
            work["least_block"] = TRANSPOSITION_ROWS if kind == Kind.PROPAGATE else work["least_block"]
            return work | {"cost": width * (depth + COPY_COST), "base_cost": width * depth * LOAD_COST}
        extent = max(half, sizes[layer - 1] + 1 - half)
        return work | {
            "extent": extent,
            "cost": width * FORMULA_COST,
            "cost_per_row": width * (kind != Kind.UPDATE),
        }
