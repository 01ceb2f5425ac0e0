"""What each column of a table is: numbers, dates or categories, or nothing to learn from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpunn.data.dates import Dates, read_dates
from gpunn.data.spelling import Numbers, case_matters, fold, read_numbers, tidy
from gpunn.data.table import Cells, Table

STRAY_SHARE = 0.1  # a column with fewer cells than this that are not numbers is numbers with mistakes
FEW_VALUES = 10  # unless it has no more values than this, as in 0, 1, 2, "3+"
PROBE_VALUES = 200
SYNONYMS = (
    ("true", "yes", "y", "t", "1"),
    ("false", "no", "n", "f", "0"),
    ("", "?", "na", "n/a", "nan", "null", "none"),
)
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|key|index|idx|no|nr|number|row)$|[a-z](Id|ID|No|Number)$|^#$")
MADE_UP_NAME = re.compile(r"column1|Unnamed: 0|_c0")
DATE_NAME = re.compile(r"(^|[\W_])(?i:date)($|[\W_])|[a-z]Date$")
SERIAL_1970 = 25569  # spreadsheets count days from 1900
AXIS_NAME = re.compile(r"year|month|week|day|date|hour|time|step|\bage|^[txn]$", re.IGNORECASE)


@dataclass
class NumberField:
    name: str
    unit: str = ""
    kind: str = "number"

    def read(self, table: Table) -> np.ndarray:
        """float64, with NaN for gaps."""
        column = table.columns[self.name]
        if isinstance(column, Cells) or column.dtype.kind == "M":
            cells = Cells.of(column)
            with _in_column(self.name):
                numbers = read_numbers(cells.values, table.spelling.decimal)
            _refuse(table, self.name, cells, numbers.strays, "a number")
            if numbers.unit and self.unit and numbers.unit != self.unit:
                raise ValueError(f"column {self.name!r} is in {numbers.unit!r}; convert it to {self.unit!r}")
            column = numbers.values[cells.codes]
        values = column.astype(np.float64, copy=False)
        if np.isinf(values).any():
            cells = Cells.of(values)
            _refuse(table, self.name, cells, np.isinf(cells.values), "a finite number")
        return values


@dataclass
class DateField:
    name: str
    day_first: bool | None = None
    kind: str = "date"

    def read(self, table: Table) -> np.ndarray:
        """Seconds since 1970, with NaN for gaps."""
        column = table.columns[self.name]
        if not isinstance(column, Cells) and column.dtype.kind == "M":
            return (column - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        if not isinstance(column, Cells) and _are_serial_dates(column):
            return (column - SERIAL_1970) * 86400.0
        cells, given = Cells.of(column), table.spelling.day_first
        with _in_column(self.name):
            dates = read_dates(cells.values, self.day_first if given is None else given)
        _refuse(table, self.name, cells, dates.strays, "a date such as 2024-01-31")
        return dates.values[cells.codes]


@dataclass
class CategoryField:
    name: str
    levels: list[str] = field(default_factory=list)  # a gap is the level ""
    keep_case: bool = False
    trimmed: bool = False  # whether training had more levels than these
    kind: str = "category"

    @classmethod
    def fit(cls, name: str, cells: Cells) -> tuple[CategoryField, np.ndarray]:
        """The field with each level in its commonest spelling, and the number of rows at each level."""
        spellings: Counter[str] = Counter()
        for value, count in zip(cells.values, cells.counts().tolist(), strict=True):
            spellings[tidy(value)] += count
        keep_case = case_matters(spellings)
        levels: dict[str, list[Any]] = {}
        for text, count in sorted(spellings.items(), key=lambda item: (-item[1], item[0])):
            levels.setdefault(fold(text, keep_case), [text, 0])[1] += count
        ordered = [levels[key] for key in sorted(levels)]
        return cls(name, [text for text, _ in ordered], keep_case), np.array([count for _, count in ordered])

    @cached_property
    def index(self) -> dict[str, int]:
        """Each level's position, by its own spelling, its folded one and those that mean the same."""
        index = {fold(level, self.keep_case): code for code, level in enumerate(self.levels)}
        for words in SYNONYMS:
            known = [word for word in words if word in index]
            yes_or_no = len(self.levels) <= 3 and all(any(w in index for w in pair) for pair in SYNONYMS[:2])
            if len(known) == 1 and (yes_or_no or "" in words):
                index = dict.fromkeys(words, index[known[0]]) | index
        return index | {level: code for code, level in enumerate(self.levels)}

    def code(self, cell: Any) -> int:
        """The cell's level, or -1."""
        index = self.index
        return (
            index[cell] if type(cell) is str and cell in index else index.get(fold(cell, self.keep_case), -1)
        )

    def read(self, table: Table) -> tuple[np.ndarray, list[str]]:
        """Each row's level or -1, and the values that are no level."""
        cells = Cells.of(table.columns[self.name])
        codes = [self.code(value) for value in cells.values]
        unknown = [tidy(value) for value, code in zip(cells.values, codes, strict=True) if code < 0]
        return np.array(codes, np.int32)[cells.codes], [text for text in unknown if text]


Field = NumberField | DateField | CategoryField
FIELD_KINDS: dict[str, Any] = {kind.kind: kind for kind in (NumberField, DateField, CategoryField)}


def measured_field(name: str, table: Table) -> NumberField | DateField | None:
    """The field for a column of numbers or dates; None for any other."""
    column = table.columns[name]
    if not isinstance(column, Cells):
        is_date = column.dtype.kind == "M" or (DATE_NAME.search(name) and _are_serial_dates(column))
        return DateField(name) if is_date else NumberField(name)
    if any(isinstance(value, bool) for value in column.values[:3]):
        return None
    # A glance at some values saves reading a million names twice to learn that they are names.
    probe = column.values[:: 1 + len(column.values) // PROBE_VALUES]
    with _in_column(name):
        if read_numbers(probe, ".").strays.mean() < 0.9:
            numbers = read_numbers(column.values, table.spelling.decimal)
            if _mostly_read(numbers, column):
                return NumberField(name, numbers.unit)
        if read_dates(probe, True).strays.mean() < 0.9:
            dates = read_dates(column.values, table.spelling.day_first)
            if _mostly_read(dates, column):
                return DateField(name, dates.day_first)
    return None


def _are_serial_dates(values: np.ndarray) -> bool:
    """Whether these could be a spreadsheet's day numbers, from 1927 to 2119."""
    return not ((values < 10_000) | (values > 80_000)).any()


def _mostly_read(result: Numbers | Dates, cells: Cells) -> bool:
    counts, read = cells.counts(), ~np.isnan(result.values)
    if not result.strays.any():
        return bool(read.any())
    return read.sum() > FEW_VALUES and counts[result.strays].sum() <= STRAY_SHARE * counts[read].sum()


def is_free_text(levels: Sequence[str], counts: np.ndarray) -> bool:
    """Whether a column of text names its rows rather than groups them."""
    present = counts[[bool(level) for level in levels]]
    return len(present) >= FEW_VALUES and len(present) > present.sum() / 2


def is_identifier(name: str, values: np.ndarray, sampled_from: int) -> bool:
    """Whether a column of numbers counts or names the rows. Those often leak how the rows were sorted."""
    n = len(values)
    head = values[:1000]
    if n < FEW_VALUES or not (head == np.round(head)).all() or len(np.unique(head)) < 0.9 * len(head):
        return False
    distinct = len(np.unique(values))
    if ID_NAME.search(name):
        return distinct >= 0.9 * n
    if MADE_UP_NAME.fullmatch(name) and values.min() >= 10_000 and np.ptp(values) > values.min():
        return distinct >= 0.9 * n
    # Measurements packed this closely would repeat.
    packed = np.ptp(values) < min(4 * (sampled_from or n), n * n / 10)
    return distinct == n and packed and not AXIS_NAME.search(name)


@contextmanager
def _in_column(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in column {name!r}, {error}") from error


def _refuse(table: Table, name: str, cells: Cells, wrong: np.ndarray, expected: str) -> None:
    if wrong.any():
        row = int(wrong[cells.codes].argmax())
        text = tidy(cells.values[cells.codes[row]])[:80]
        raise ValueError(
            f"column {name!r} has {text!r} in row {table.rows[row]}, which is not {expected}; "
            f"correct it, or if it marks a missing value pass --na {text!r} (na= in Python)"
        )
