"""`ArrayEncoder`: arrays of numbers are used where they lie, and scaled as the network reads them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpunn.backends.exchange import to_host
from gpunn.backends.operations import Array, Scaling
from gpunn.data.fields import NumberField
from gpunn.data.ramps import MOST_SPREADS
from gpunn.data.table import Table, as_table, is_table
from gpunn.inputs import as_numbers
from gpunn.storage import Contents

BLOCK_CELLS = 1 << 18


class ArrayEncoder:
    def __init__(self, shape: tuple[int, ...], scaling: Scaling | None, names: list[str] | None) -> None:
        self.shape = shape  # of one sample
        self.width = math.prod(shape)
        self.scaling = scaling  # on the host
        self.names = names  # of the columns, where the numbers came as a table

    @classmethod
    def fit(cls, x: Array, scale: bool, names: list[str] | None = None) -> ArrayEncoder:
        """Learn from the training rows, which are finite."""
        pixels = x.ndim > 2
        return cls(x.shape[1:], _scaling(x.reshape(len(x), -1), pixels) if scale else None, names)

    def encode(self, X: Any, dtype: np.dtype, warn: bool = True) -> Array:
        """`X` as an array of numbers. The network checks its width and its values."""
        if not is_table(X):
            return X
        table = as_table(X)
        return table_numbers(table.select(self.names) if self.names and table.named else table)

    def encode_parts(self, X: Any, dtype: np.dtype) -> tuple[Array]:
        return (self.encode(X, dtype),)

    def describe(self) -> list[str]:
        return [f"Each sample is {' x '.join(map(str, self.shape))} numbers."]

    def omissions(self) -> list[str]:
        return []

    def contents(self) -> Contents:
        header = {"kind": "array", "shape": list(self.shape), "names": self.names}
        return Contents(header, self.scaling._asdict() if self.scaling else {})

    @classmethod
    def from_contents(cls, contents: Contents) -> ArrayEncoder:
        shape, scaling = tuple(contents.header["shape"]), None
        if contents.tensors:
            scaling = Scaling(*(contents.tensor(n, (math.prod(shape),), np.float64) for n in Scaling._fields))
            if not np.isfinite(scaling).all():
                raise ValueError("its scaling is damaged")
        return cls(shape, scaling, contents.header["names"])


def table_numbers(table: Table) -> np.ndarray:
    return np.column_stack([NumberField(name).read(table) for name in table.columns])


def as_samples(X: Any) -> Array:
    x = as_numbers(X, "X")
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise ValueError(f"X has shape {x.shape}; give one row for each sample, as in X.reshape(-1, 1)")
    return x


def _scaling(x: Array, pixels: bool) -> Scaling:
    """Standard scores, summed in float64 a block at a time. The pixels of an image share one scale."""
    least = x.min(axis=0).astype(np.float64)
    span = x.max(axis=0) - least
    constant = span == 0
    span[constant] = 1
    step, sums, squares = max(1, BLOCK_CELLS // x.shape[1]), 0, 0
    for start in range(0, len(x), step):
        block = x[start : start + step] - least
        block /= span
        sums += block.sum(axis=0)
        block *= block
        squares += block.sum(axis=0)
    least, span, constant = map(to_host, (least, span, constant))
    mean = to_host(sums) / len(x)
    share = np.sqrt(np.maximum(to_host(squares) / len(x) - mean * mean, 0))
    if pixels and not constant.all():
        spread = np.full(len(span), span.max() * np.sqrt(np.mean((share * span / span.max()) ** 2)))
    else:
        spread = np.where(constant, 1.0, span * np.maximum(share, 1 / MOST_SPREADS))
    return Scaling(least + mean * span, 1 / spread)
