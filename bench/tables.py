"""Score gpunn's defaults beside scikit-learn's scaled MLP and its boosting, on the same splits.

python bench/tables.py FOLDER    # the folder with the files named in tables_data.py
python bench/tables.py           # sets that come with scikit-learn, on which no default was chosen
"""

import argparse
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from tables_data import CASES
from tables_sklearn import pipeline

import gpunn

Task = tuple[str, pd.DataFrame, pd.Series, bool]  # the last is true for regression


def published(folder: Path) -> Iterator[Task]:
    for name, case in CASES.items():
        X = case.frame(folder)
        yield name, X, X.pop(case.target), case.regression


def untuned() -> Iterator[Task]:
    sets = {
        "wine cultivars": datasets.load_wine(return_X_y=True),
        "cancer diagnosis": datasets.load_breast_cancer(return_X_y=True),
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "clusters": datasets.make_classification(8000, 40, n_informative=12, n_classes=5, random_state=0),
        "moons": datasets.make_moons(1000, noise=0.25, random_state=0),
        "hastie": datasets.make_hastie_10_2(6000, random_state=0),
        "friedman 1": datasets.make_friedman1(3000, noise=1, random_state=0),
        "friedman 3": datasets.make_friedman3(1000, noise=0.05, random_state=0),
        "linear": datasets.make_regression(1000, 30, noise=20, random_state=0),
    }
    for name, (X, y) in sets.items():
        yield name, pd.DataFrame(X).add_prefix("x"), pd.Series(y), len(np.unique(y)) > 20


def boosting_score(X: Any, X_test: Any, y: Any, y_test: Any, regression: bool) -> float:
    kinds = {
        name: pd.CategoricalDtype(X[name].dropna().unique()) for name in X.select_dtypes(exclude="number")
    }
    model = (HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier)(random_state=0)
    known = X_test.assign(**{name: X_test[name].where(X_test[name].isin(X[name])) for name in kinds})
    return model.fit(X.astype(kinds), y).score(known.astype(kinds), y_test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=5, help="of gpunn; the split stays the same")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    logging.getLogger("gpunn").setLevel(logging.ERROR)
    print("| table | metric | gpunn | its range | noise | MLP | boosting |\n" + "| --- " * 7 + "|")
    rows = []
    for name, X, y, regression in published(arguments.folder) if arguments.folder else untuned():
        split = X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
        reports = [
            gpunn.Model(seed=seed).fit(X, y).evaluate(X_test, y_test) for seed in range(arguments.seeds)
        ]
        scores, first = [report.score for report in reports], reports[0]
        losses = (
            (first.actual - first.predicted) ** 2 / y_test.var()
            if regression
            else first.actual != first.predicted
        )
        noise = np.std(losses) / np.sqrt(len(losses))  # the standard error of a score on this many rows
        mlp = pipeline(X, regression).fit(X, y).score(X_test, y_test)
        rows.append((np.mean(scores), mlp, boosting_score(*split, regression)))
        print(
            f"| {name} | {'R²' if regression else 'accuracy'} | {rows[-1][0]:.3f} | "
            f"{min(scores):.3f} to {max(scores):.3f} | {noise:.3f} | {mlp:.3f} | {rows[-1][2]:.3f} |",
            flush=True,
        )
    print("| mean | | {:.3f} | | | {:.3f} | {:.3f} |".format(*np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
