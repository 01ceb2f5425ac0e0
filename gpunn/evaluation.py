"""Passes over a whole dataset that leave the weights as they are."""

import numpy as np

from gpunn import propagation
from gpunn.backends.interface import Engine
from gpunn.backends.operations import Array, Dataset, Job, make_steps


def cost_and_outputs(engine: Engine, data: Dataset, rows: int | None = None) -> tuple[float, Array]:
    """The mean cost, without L2, and the outputs: of every row, or of the first `rows`."""
    architecture, rows = engine.architecture, rows or len(data)
    with engine.backend.activate():
        out = engine.backend.xp.empty((rows, architecture.sizes[-1]), architecture.dtype)
    steps = make_steps(0, rows, engine.chunk_rows, 1 / rows)
    return float(engine.run(Job(propagation.evaluation(architecture.depth), data, steps, out=out)).sum()), out


def accumulate_gradient(engine: Engine, data: Dataset, step: np.void, order: Array | None = None) -> float:
    """Leave the gradient of one step, however many rows it has, in `engine.gradient`; return its loss."""
    start = int(step["start"])
    cuts = make_steps(start, start + int(step["rows"]), engine.max_rows)
    parts = np.full(len(cuts), step)
    parts["start"], parts["rows"] = cuts["start"], cuts["rows"]
    parts["l2"][1:] = 0  # the penalty counts once
    with engine.backend.activate():
        engine.gradient.fill(0)
    program = propagation.accumulation(engine.architecture.depth)
    return sum(float(engine.run(Job(program, data, parts[i : i + 1], order))[0]) for i in range(len(parts)))


def cost_and_gradient(engine: Engine, data: Dataset, l2: float) -> tuple[float, np.ndarray]:
    """The cost of the whole dataset with λ = `l2`, and its gradient in standard order."""
    engine.architecture.require_slopes()
    steps = make_steps(0, len(data), len(data), 1 / len(data))
    steps["l2"] = l2 / len(data)
    return accumulate_gradient(engine, data, steps[0]), engine.read(engine.gradient)


def classes_of(outputs: Array) -> Array:
    """Each row's largest output; with one output, whether it exceeds 0.5."""
    return (outputs[:, 0] > 0.5).astype(np.int64) if outputs.shape[1] == 1 else outputs.argmax(axis=1)


def accuracy(engine: Engine, data: Dataset, outputs: Array) -> float:
    """The share of rows whose class is right. NaN where the targets are not classes."""
    with engine.backend.activate():
        if data.labels is not None:
            return float((classes_of(outputs) == data.labels).mean())
        targets: Array = data.targets
        if not bool(((targets == 0) | (targets == 1)).all()) and not engine.architecture.head.softmax:
            return float("nan")
        if engine.architecture.head.softmax or bool(
            (targets.sum(axis=1) == 1).all() and targets.shape[1] > 1
        ):
            return float((classes_of(outputs) == classes_of(targets)).mean())
        return float(((outputs > 0.5) == (targets == 1)).all(axis=1).mean())
