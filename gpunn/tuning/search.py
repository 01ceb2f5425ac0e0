"""Which runs to try next, to find each batch size's quickest way to a target score.

A run is planned for a whole number of epochs, over which the learning rate follows its schedule, and is
judged by its score at the end. This module only decides; it trains nothing.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

RATE_FACTOR = 2.0
MOST_RATE_STEPS = 7  # up or down from the first guess
SEEDS = (3, 5)  # for a result to count, and for the leaders
LEADING = 1.6  # within this factor of the best time, a batch size is a leader
OUTPACED = 3.0  # a batch size is put last once another scores as well in this fraction of its time


class Trial(NamedTuple):
    epochs: int
    rate_step: int  # the learning rate is the first guess times RATE_FACTOR to this power
    seed: int


def ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 11, ...: numbers of epochs about √2 apart, ending at `most`."""
    return sorted({min(most, round(2 ** (k / 2))) for k in range(2 * most.bit_length() + 1)})


@dataclass(eq=False)
class Candidate:
    """One batch size, and the scores of its runs. A run that diverged scores -inf."""

    batch_size: int
    first_rate: float
    most_epochs: int
    epoch_seconds: float
    tune_rate: bool = True
    scores: dict[int, dict[int, list[float]]] = field(default_factory=lambda: defaultdict(dict))

    def rate(self, step: int) -> float:
        return float(f"{self.first_rate * RATE_FACTOR**step:.2g}") if self.tune_rate else self.first_rate

    def record(self, trial: Trial, score: float) -> None:
        self.scores[trial.epochs].setdefault(trial.rate_step, []).append(score)

    def best_step(self, epochs: int) -> int:
        by_step = self.scores[epochs]
        return max(by_step, key=lambda step: (_reliable(by_step[step]), -abs(step)))

    def score(self, epochs: int) -> float:
        return _reliable(self.scores[epochs][self.best_step(epochs)])

    @property
    def best_score(self) -> float:
        return max(map(self.score, self.scores), default=-math.inf)

    def epochs_to(self, target: float) -> int | None:
        return min((epochs for epochs in self.scores if self.score(epochs) >= target), default=None)

    def seconds_to(self, target: float) -> float:
        return (self.epochs_to(target) or math.inf) * self.epoch_seconds

    def seeds_at(self, epochs: int) -> int:
        return len(self.scores[epochs][self.best_step(epochs)])

    def wanted(self, target: float, near: float, seeds: int) -> list[Trial]:
        """The next runs, or none. A score within `near` below the target may yet reach it."""
        shortest = self.epochs_to(target)
        top = max((epochs for epochs in self.scores if epochs < (shortest or math.inf)), default=0)
        between = [epochs for epochs in ladder(self.most_epochs) if top < epochs < (shortest or math.inf)]
        promising = top > 0 and self.score(top) >= target - near
        if shortest and not between:
            return self._settle(shortest, seeds) or (self._settle(top, seeds) if promising else [])
        if not top:
            return [Trial(1, 0, 0)]
        # Long runs prefer other rates than short ones, but to tune every length would cost too much.
        tuned = max((e for e, by_step in self.scores.items() if e <= top and len(by_step) > 1), default=0)
        if (promising or not between or top == tuned or top >= 4 * tuned) and (
            trials := self._neighbours(top)
        ):
            return trials
        longer = [epochs for epochs in between if epochs <= 2 * top][: 1 if promising else None]
        return [Trial(longer[-1], self.best_step(top), 0)] if longer else []

    def _neighbours(self, epochs: int) -> list[Trial]:
        best = self.best_step(epochs)
        if self.score(epochs) == -math.inf:  # all diverged, so only lower rates are worth trying
            best = min(self.scores[epochs])
        steps = (best - 1, best + 1) if self.tune_rate else ()
        untried = [s for s in steps if s not in self.scores[epochs] and abs(s) <= MOST_RATE_STEPS]
        return [Trial(epochs, step, 0) for step in untried]

    def _settle(self, epochs: int, seeds: int) -> list[Trial]:
        repeats = [
            Trial(epochs, self.best_step(epochs), seed) for seed in range(self.seeds_at(epochs), seeds)
        ]
        return self._neighbours(epochs) or repeats


def _reliable(scores: list[float]) -> float:
    """A score that most seeds reach."""
    if -math.inf in scores or len(scores) == 1:
        return min(scores)
    return statistics.fmean(scores) - statistics.stdev(scores)


def next_trials(
    candidates: list[Candidate], target: float, near: float
) -> list[tuple[Candidate, list[Trial]]]:
    """What each batch size wants to try, most useful first: the quickest of those still in the race."""
    best_seconds = min(candidate.seconds_to(target) for candidate in candidates)
    ranked = []
    for candidate in candidates:
        seconds = candidate.seconds_to(target)
        leads = seconds <= LEADING * best_seconds < math.inf
        trials = candidate.wanted(target, near, SEEDS[0])
        if trials:
            length = trials[0].epochs * candidate.epoch_seconds
            behind = not leads and (length > LEADING * best_seconds or _outpaced(candidate, candidates))
            ranked.append(((2 * behind, length), candidate, trials))
        elif leads and (trials := candidate.wanted(target, near, SEEDS[1])):
            ranked.append(((1, seconds), candidate, trials))
    return [(candidate, trials) for _, candidate, trials in sorted(ranked, key=lambda entry: entry[0])]


def _outpaced(candidate: Candidate, candidates: list[Candidate]) -> bool:
    if not candidate.scores or (candidate.tune_rate and len(candidate.scores[min(candidate.scores)]) < 2):
        return False  # it has not had a fair try
    spent = max(candidate.scores) * candidate.epoch_seconds
    return any(OUTPACED * other.seconds_to(candidate.best_score) <= spent for other in candidates)
