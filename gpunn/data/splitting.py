"""Setting rows aside, by a seed."""

import numpy as np


def strata_of(values: np.ndarray, task: str) -> np.ndarray:
    """A group number for each row, from the values that `Targets.read` gives."""
    if task == "regression":  # about ten bands of the first target
        bands = np.linspace(0, 1, min(10, 1 + len(values) // 20) + 1)[1:-1]
        return np.searchsorted(np.quantile(values[:, 0], bands), values[:, 0])
    if task == "multilabel":  # each row's rarest label
        rarity = np.argsort(np.argsort(-values.sum(axis=0), kind="stable")) + 1
        return (values * rarity).max(axis=1).astype(np.intp)
    return values


def split_rows(strata: np.ndarray, share: float, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows set aside. Every group gives its share, but never its last row."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    taken = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    aside = np.zeros(len(order), bool)
    aside[order[taken]] = True
    left = np.bincount(strata[~aside], minlength=strata.max() + 1)
    aside &= left[strata] > 0
    return np.flatnonzero(~aside), np.flatnonzero(aside)
