"""What DATA means on the command line: a name, a folder of IDX files, an .npz or a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpunn.data.arrays import read_idx_folder, read_npz
from gpunn.data.downloads import DOWNLOADS, fetch
from gpunn.data.files import ReadOptions, read_chunks
from gpunn.data.table import Table, concatenate

# Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository (CC BY 4.0):
# the 1,797 images of its test part, as scikit-learn distributes them.
DIGITS = Path(__file__).with_name("digits.npz")
NAMES = ("digits", *DOWNLOADS)


class Examples(NamedTuple):
    X: np.ndarray | Table
    y: Any = None  # None where the targets are columns of the table, or absent


class Source(NamedTuple):
    train: Examples
    test: Examples | None = None  # where the data comes with its own test part
    task: str = "auto"


def load_source(data: str, options: ReadOptions) -> Source:
    """All of DATA, in memory."""
    path = _locate(data)
    return _arrays(path) or Source(Examples(concatenate(list(read_chunks(path, options)))))


def stream_examples(data: str, options: ReadOptions) -> Iterator[Examples]:
    """The rows of DATA to predict or score, in parts: its test part if it has one, and otherwise all."""
    path = _locate(data)
    if source := _arrays(path):
        yield source.test or source.train
    else:
        yield from map(Examples, read_chunks(path, options))


def _locate(data: str) -> Path:
    path = Path(data)
    if data in NAMES and not path.is_file() and not any(path.glob("*idx*")):
        return DIGITS if data == "digits" else fetch(data)
    if not path.exists():
        raise FileNotFoundError(
            f"there is no file or folder {data!r}; the built-in names are {', '.join(NAMES)}"
        )
    return path


def _arrays(path: Path) -> Source | None:
    if path.is_dir():
        train, *test = (Examples(*pair) for pair in read_idx_folder(path).values())
        whole_labels = train.y.ndim == 1 and train.y.dtype.kind in "iu"
        return Source(train, test[0] if test else None, "classification" if whole_labels else "auto")
    if path.suffix.lower() != ".npz":
        return None
    arrays = read_npz(path)
    first = "" if "x" in arrays else "_train"
    train, *test = (
        Examples(arrays[f"x{p}"], arrays.get(f"y{p}")) for p in (first, "_test") if f"x{p}" in arrays
    )
    return Source(train, test[0] if test else None)
