"""How good a model's predictions are, beside the best constant answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.data.table import listed
from gpunn.data.targets import Targets

SIGNIFICANT = 2.0  # standard errors
LEAST_GAIN = 0.01  # the share of a constant's squared error that a model must remove
LEAST_ROWS_TO_IGNORE = 3  # a class with fewer may be missed by chance
LEARNED_NOTHING = "The model has learned nothing: on these rows it is no better than a constant answer."


@dataclass(frozen=True, eq=False)
class Report:
    """`score` and `baseline` are accuracy or R², of the model and of the training rows' best constant.

    For several labels, accuracy is the share of rows with every label right. R² is the mean over the targets.
    """

    metric: str
    score: float
    baseline: float
    rows: int
    recall: dict[Any, float]  # for each class or label that occurs
    rmse: dict[str, float]  # for each target, in its own units
    mae: dict[str, float]
    warnings: list[str]
    # As `Targets.read` gives them.
    actual: np.ndarray = field(repr=False)
    predicted: np.ndarray = field(repr=False)

    def to_data(self) -> dict[str, Any]:
        data = {name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)}
        return data | {"recall": {str(label): share for label, share in self.recall.items()}}

    def lines(self) -> list[str]:
        metric = "R²" if self.metric == "r2" else "Accuracy"
        lines = [
            f"{metric} {self.score:.4f} on {self.rows:,} rows; a constant answer scores {self.baseline:.4f}."
        ]
        if self.recall:
            worst = sorted(self.recall, key=self.recall.__getitem__)[:30]
            title = (
                "Recall" if len(worst) == len(self.recall) else f"Recall of the {len(worst)} worst classes"
            )
            shares = (f"{label!r} {share:.2f}" for label, share in self.recall.items() if label in worst)
            lines.append(f"{title}: {', '.join(shares)}.")
        lines += [
            f"Error in {name!r}: {self.mae[name]:.6g} on average, {rmse:.6g} root mean square."
            for name, rmse in self.rmse.items()
        ]
        return lines + self.warnings

    def __str__(self) -> str:
        return "\n".join(self.lines())


def judge(targets: Targets, actual: np.ndarray, predicted: np.ndarray) -> Report:
    if len(actual) == 0:
        raise ValueError("there are no rows to score")
    return (_regression if targets.task == "regression" else _classification)(targets, actual, predicted)


def _regression(targets: Targets, actual: np.ndarray, predicted: np.ndarray) -> Report:
    # In this unit no square overflows or vanishes.
    unit = np.maximum(
        np.abs([actual, predicted]).max(axis=(0, 1)), np.abs(targets.typical) + np.finfo(float).tiny
    )
    variance = np.where(np.ptp(actual, axis=0) > 0, (actual / unit).var(axis=0), 0)
    errors, constant_errors = (
        np.square((x - actual) / unit).mean(axis=0) for x in (predicted, targets.typical)
    )

    def r2(errors: np.ndarray) -> np.ndarray:
        return np.where(variance > 0, 1 - errors / np.where(variance > 0, variance, 1), errors == 0)

    scores, baselines = r2(errors), r2(constant_errors)
    useless = (errors >= (1 - LEAST_GAIN) * constant_errors) | ((scores < LEAST_GAIN) & (variance > 0))
    names = [name for name, flag in zip(targets.names, useless, strict=True) if flag]
    partly = [f"The model has learned nothing about {listed(names)}."] if names else []
    rmse, mae = np.sqrt(errors) * unit, np.abs(predicted - actual).mean(axis=0)
    return Report(
        "r2",
        float(scores.mean()),
        float(baselines.mean()),
        len(actual),
        {},
        dict(zip(targets.names, rmse.tolist(), strict=True)),
        dict(zip(targets.names, mae.tolist(), strict=True)),
        [LEARNED_NOTHING] if useless.all() else partly,
        actual,
        predicted,
    )


def _classification(targets: Targets, actual: np.ndarray, predicted: np.ndarray) -> Report:
    labels, n = targets.labels, len(actual)
    if targets.task == "multilabel":
        present, chosen, found = (flags.sum(axis=0) for flags in (actual, predicted, actual * predicted))
        score, baseline = ((actual == answer).all(axis=1).mean() for answer in (predicted, targets.typical))
        trials = n * len(labels)
        agreement = (actual == predicted).mean()
        chance = (present * chosen + (n - present) * (n - chosen)).mean() / n**2
    else:
        known = actual[actual >= 0]
        present, chosen, found = (
            np.bincount(codes, minlength=len(labels))
            for codes in (known, predicted, actual[actual == predicted])
        )
        score, baseline = (actual == predicted).mean(), (actual == targets.typical).mean()
        trials, agreement, chance = n, score, (present * chosen).sum() / n**2
    warnings = []
    # Luck is judged against answers dealt at random in the model's own proportions.
    luck = SIGNIFICANT * np.sqrt(_chance_variance(present / n, chosen / n, targets.task) / trials)
    if score < 1 and agreement <= chance + luck + 1e-12 and score <= baseline + luck:
        warnings.append(LEARNED_NOTHING)
    elif score <= baseline < 1:
        warnings.append("The model is no more accurate than a constant answer; judge it by its recall.")
    ignored = [
        label
        for label, *c in zip(labels, present, chosen, strict=True)
        if c[0] >= LEAST_ROWS_TO_IGNORE and not c[1]
    ]
    if ignored:
        advice = (
            ""
            if targets.task == "multilabel"
            else "; balanced class weights (--class-weight balanced) may help"
        )
        warnings.append(f"The model ignores {listed(ignored)}, which it never predicts{advice}.")
    if strangers := int((actual < 0).sum()):
        warnings.append(f"{strangers:,} rows have a class that training did not have, and count as wrong.")
    recall = {
        label: float(hit / all_) for label, hit, all_ in zip(labels, found, present, strict=True) if all_
    }
    return Report("accuracy", float(score), float(baseline), n, recall, {}, {}, warnings, actual, predicted)


def _chance_variance(p: np.ndarray, q: np.ndarray, task: str) -> float:
    """The variance, for each trial, of the agreement of unrelated answers with shares p and q."""
    if task == "multilabel":
        return float((4 * p * (1 - p) * q * (1 - q)).mean())
    chance = (p * q).sum()
    return float(max(0, chance + chance**2 - (p * q * (p + q)).sum()))
