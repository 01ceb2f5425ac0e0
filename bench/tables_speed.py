"""Time gpunn on tables beside pandas and scikit-learn. Run it on a quiet machine.

python bench/tables_speed.py FOLDER [--parts process one-row million]
"""

import argparse
import subprocess
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tables_data import CASES
from tables_sklearn import pipeline, preprocessing

import gpunn

TIMED = ("letters", "adult", "housing")


def compare(
    name: str, ours: Callable[[], Any], theirs: Callable[[], Any], repeat: int, number: int = 1
) -> None:
    """The medians of turns taken alternately, after one that fills the caches."""
    turns = [[timeit.timeit(f, number=number) / number for f in (ours, theirs)] for _ in range(repeat + 1)]
    a, b = map(median, zip(*turns[1:], strict=True))
    factor, unit = (1, "s") if b > 0.1 else (1e6, "µs")
    print(f"| {name} | {a * factor:.2f} {unit} | {b * factor:.2f} {unit} | {a / b:.2f} |", flush=True)


def python(*arguments: Any) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def process(folder: Path, repeat: int, rows: int) -> None:
    script = Path(__file__).with_name("tables_sklearn.py")
    for name in TIMED:
        ours = partial(
            python, "-m", "gpunn", "train", folder / CASES[name].file, "--target", CASES[name].target
        )
        compare(f"whole process, {name}", ours, partial(python, script, folder, name), repeat)


def one_row(folder: Path, repeat: int, rows: int) -> None:
    for name in TIMED:
        X = CASES[name].frame(folder)
        y = X.pop(CASES[name].target)
        pairs = [("DataFrame", X, pipeline(X, CASES[name].regression, max_iter=1))]
        if name == "letters":
            pairs.append(
                ("array", X.to_numpy(float), make_pipeline(StandardScaler(), MLPClassifier(max_iter=1)))
            )
        for kind, data, theirs in pairs:
            calls = (
                partial(model.fit(data, y).predict, data[:1]) for model in (gpunn.Model(epochs=1), theirs)
            )
            compare(f"one row, {name} as {kind}", *calls, repeat, number=300)


def million(folder: Path, repeat: int, rows: int) -> None:
    def ours(path: Path, target: str) -> None:
        gpunn.Model().prepare(gpunn.read_table(path), target)

    def theirs(path: Path, target: str) -> None:
        X = pd.read_csv(path).drop(columns=target)
        preprocessing(X).fit_transform(X)

    with tempfile.TemporaryDirectory() as scratch:
        for name in TIMED:
            case, path = CASES[name], Path(scratch, f"{name}.csv")
            frame = case.frame(folder)
            frame.iloc[np.random.default_rng(0).integers(len(frame), size=rows)].to_csv(path, index=False)
            calls = (partial(function, path, case.target) for function in (ours, theirs))
            compare(f"read and preprocess {rows:,} rows of {name}", *calls, repeat)


def main() -> None:
    parts = {"process": process, "one-row": one_row, "million": million}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| job | gpunn | pandas and scikit-learn | ratio |\n" + "| --- " * 4 + "|")
    for part in arguments.parts:
        parts[part](arguments.folder, arguments.repeat, arguments.rows)


if __name__ == "__main__":
    main()
