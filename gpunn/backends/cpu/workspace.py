"""The buffers of one running job, and programs recorded as tables of addresses into them."""

from functools import cache
from itertools import accumulate
from typing import Any

import numba
import numpy as np

from gpunn.backends.cpu import data_kernels, layer_kernels
from gpunn.backends.cpu.compiler import address_of
from gpunn.backends.cpu.endings import Ending, ending_address
from gpunn.backends.cpu.layout import Layout
from gpunn.backends.cpu.machine import TILE_ROWS
from gpunn.backends.cpu.memory import Pointer, aligned_zeros
from gpunn.backends.cpu.product import multiply_address
from gpunn.backends.cpu.table import job_struct, operation_struct
from gpunn.backends.cpu.team import compile_team, core_count
from gpunn.backends.interface import Engine
from gpunn.backends.operations import Kind, Operation, Program
from gpunn.expression import record
from gpunn.formulas.updates import RULES

KERNELS = {
    Kind.GATHER: data_kernels.gather,
    Kind.FORWARD: layer_kernels.forward,
    Kind.OUTPUT: data_kernels.output,
    Kind.OUTPUT_ERROR: data_kernels.output_error,
    Kind.PROPAGATE: layer_kernels.propagate,
    Kind.GRADIENT: layer_kernels.gradient,
    Kind.ACCUMULATE: layer_kernels.gradient,
    Kind.CLIP: layer_kernels.gradient_squares,
    Kind.UPDATE: layer_kernels.update,
}
# What one element costs, in multiply-adds of a product.
COPY_COST, FORMULA_COST = 16, 24
# A task of BP2 transposes its weights first, which so many rows repay.
TRANSPOSITION_ROWS = 256


@cache
def _kernel_addresses(real: Any, stored: Any) -> dict[Kind, int]:
    """All at once, with the team's loops, so that no later shape has anything to compile."""
    compile_team()
    structs = {kind: operation_struct(real, stored if kind == Kind.GATHER else real) for kind in KERNELS}
    return {kind: address_of(kernel, structs[kind], *[numba.int64] * 4) for kind, kernel in KERNELS.items()}


def _update_ending(rule: Any) -> Ending:
    formula = record(lambda w, g, clip, *rest: rule.formula(w, g * clip, *rest), rule.formula.inputs + 1)
    moments = (2, 3)[: rule.moments]
    return Ending(formula, (0, 1, *[None] * 6, *moments), (0, *moments))


UPDATE_ENDINGS = {name: _update_ending(rule) for name, rule in RULES.items()}


class Workspace:
    """Serves one thread at a time, for steps of up to `capacity` rows."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        architecture = layout.architecture
        self.real = numba.from_dtype(architecture.dtype)
        # A, the slopes and δ of each layer in turn; the input has only A. Pages never used cost nothing.
        sizes = [capacity * layout.strides[0]] + [capacity * s for s in layout.strides[1:] for _ in range(3)]
        self.scratch_size = layout.panel * max([layer_kernels.STRIP_ROWS, *layout.padded[2:]])
        self._memory = aligned_zeros(sum(sizes) + core_count() * self.scratch_size, architecture.dtype)
        first, *rest, self.scratch = (self._address(self._memory, n) for n in accumulate(sizes, initial=0))
        self.buffers = [(first, 0, 0), *zip(rest[::3], rest[1::3], rest[2::3], strict=True)]
        self._job = job_struct(self.real, self.real).records(1)
        self._tables: dict[tuple[Program, np.dtype], tuple[int, np.ndarray]] = {}

    def table(self, engine: Engine, program: Program, stored: np.dtype) -> int:
        """The address of `program`'s table, for data of type `stored`."""
        entry = self._tables.get((program, stored))
        if entry is None:
            rows = self._record(engine, program, stored)
            entry = self._tables[program, stored] = rows.ctypes.data, rows
        return entry[0]

    def _record(self, engine: Engine, program: Program, stored: np.dtype) -> np.ndarray:
        rows: list[dict[str, int]] = []
        pending = list(program.operations)
        while pending:
            kind, layer = pending.pop(0)
            fused = kind == Kind.GRADIENT and pending[:1] == [Operation(Kind.UPDATE, layer)]
            if fused:
                pending.pop(0)
            row = {"kind": kind, **self._layer_fields(engine, layer), **self._work_fields(kind, layer)}
            row["kernel"] = _kernel_addresses(self.real, numba.from_dtype(stored))[kind]
            if ending := self._ending(engine, program, Kind.UPDATE if fused else kind, layer):
                row["ending"] = ending_address(ending, Pointer(self.real))
            if kind in (Kind.OUTPUT, Kind.OUTPUT_ERROR):
                row["normalize"] = engine.architecture.head.softmax and rows[-1]["kind"] == Kind.FORWARD
            elif kind >= Kind.GRADIENT and not fused:
                row["gradient"] = self._address(engine.gradient, self.layout.offsets[max(layer, 1) - 1])
            rows.append(row)
        table = operation_struct().records(len(rows) + 1)
        table[:-1] = [tuple(row.get(name, 0) for name in operation_struct().fields) for row in rows]
        return table

    def _layer_fields(self, engine: Engine, layer: int) -> dict[str, int]:
        layout, sizes = self.layout, self.layout.architecture.sizes
        fields = dict(zip(("a", "slope", "delta"), self.buffers[layer], strict=True))
        fields.update(
            job=self._job.ctypes.data, layer=layer, n_out=sizes[layer], stride=layout.strides[layer]
        )
        if layer:
            fields.update(zip(("a_in", "slope_in", "delta_in"), self.buffers[layer - 1], strict=True))
            fields.update(n_in=sizes[layer - 1], in_stride=layout.strides[layer - 1])
            fields.update(scratch=self.scratch, scratch_size=self.scratch_size)
            fields["multiply"] = multiply_address(Pointer(self.real))
            for name, vector in zip(
                ("weights", "moment1", "moment2"), (engine.parameters, *engine.moments), strict=False
            ):
                fields[name] = self._address(vector, layout.offsets[layer - 1])
        return fields

    def _work_fields(self, kind: Kind, layer: int) -> dict[str, int]:
        layout, sizes = self.layout, self.layout.architecture.sizes
        side = layer - 1 if kind == Kind.PROPAGATE else layer
        panels = layout.panels(side)
        width = layout.padded[side] // panels
        match kind:
            case Kind.GATHER:
                work = {"cost": layout.padded[0] * COPY_COST}
            case Kind.OUTPUT | Kind.OUTPUT_ERROR:
                work = {"cost": layout.padded[layer] * 4 * FORMULA_COST}
            case Kind.FORWARD:
                work = {"panels": panels, "cost": width * (sizes[layer - 1] + COPY_COST)}
            case Kind.PROPAGATE:
                work = {
                    "panels": panels,
                    "cost": width * (sizes[layer] + COPY_COST),
                    "least_block": TRANSPOSITION_ROWS,
                }
            case Kind.CLIP:
                work = {"extent": layout.offsets[-1] // layout.lanes, "cost": layout.lanes * COPY_COST}
            case _:
                work = {"panels": panels, "extent": sizes[layer - 1] + 1, "cost": width * FORMULA_COST}
                work["cost_per_row"] = 0 if kind == Kind.UPDATE else width
        return {"panels": 1, "least_block": 4 * TILE_ROWS} | work

    def _ending(self, engine: Engine, program: Program, kind: Kind, layer: int) -> Ending | None:
        architecture = engine.architecture
        match kind:
            case Kind.FORWARD if layer < architecture.depth and program.has(Kind.PROPAGATE):
                return Ending(architecture.activation.value_and_slope, (0,), (0, 1))
            case Kind.FORWARD if layer < architecture.depth:
                return Ending(architecture.activation.value, (0,), (0,))
            case Kind.OUTPUT:
                return Ending(architecture.head.output, (0,), (0,))
            case Kind.OUTPUT_ERROR:
                return Ending(architecture.head.cost_and_error, (0, 1), (2, 1))
            case Kind.UPDATE:
                return UPDATE_ENDINGS[engine.rule.name]
        return None

    @staticmethod
    def _address(vector: np.ndarray, offset: int) -> int:
        return vector.ctypes.data + offset * vector.itemsize
