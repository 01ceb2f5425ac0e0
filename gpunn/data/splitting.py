"""Setting rows aside, by a seed."""

import numpy as np

BLOCK_ROWS = 1 << 18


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
    # Narrow types and blocks, because a file may have tens of millions of rows.
    n = len(strata)
    strata = strata.astype(np.min_scalar_type(strata.max()))
    order = np.arange(n, dtype=np.int32)
    np.random.default_rng(seed).shuffle(order)
    order = order[np.argsort(strata[order], kind="stable")]
    aside = np.zeros(n, bool)
    for start in range(0, n, BLOCK_ROWS):
        block = order[start : start + BLOCK_ROWS]
        taken = np.diff(np.floor(np.arange(start, start + len(block) + 1) * share + 0.5)) > 0
        aside[block[taken]] = True
    left = np.bincount(strata[~aside], minlength=int(strata.max()) + 1)
    aside &= (left > 0)[strata]
    return np.flatnonzero(~aside).astype(np.int32), np.flatnonzero(aside).astype(np.int32)
