"""What `Model` chooses where the user does not. Every rule depends only on the size of the problem."""

import math
from typing import Any, NamedTuple

from gpunn.model.options import UNSAVED_SCHEDULE, Options
from gpunn.optimizers import SGD, Adam, Optimizer, Schedule
from gpunn.training import Settings

EPOCHS = 24
LEAST_STEPS = 800  # small data takes more epochs, so that it gets this many updates
MOST_EPOCHS = 200
MOST_SAMPLES = 10_000_000  # large data takes fewer, down to LEAST_EPOCHS
LEAST_EPOCHS = 5
OUTPUTS = {"binary": "sigmoid", "multiclass": "softmax", "multilabel": "sigmoid", "regression": "identity"}
ADAM_RATE = 5e-3
WEIGHT_DECAY = 0.1
DROPOUT = 0.0


class Plan(NamedTuple):
    settings: Settings  # whose schedule the run stretches over its own epochs
    epochs: int
    patience: int


def validation_share(rows: int) -> float:
    """A tenth, or up to a fifth where that is under 50 rows. A handful of rows cannot judge a model."""
    return 0.0 if rows < 50 else min(0.2, max(0.1, 50 / rows), 50_000 / rows)


def network_options(options: Options, task: str, rows: int, inputs: int, outputs: int) -> dict[str, Any]:
    """The arguments of `Network`, apart from the device."""
    hidden = options.hidden
    if hidden is None:
        hidden = (128, 64) if rows < 5000 else (256, 128)
    output = options.output
    if output == "auto":
        output = "sigmoid" if options.loss == "quadratic" and task != "regression" else OUTPUTS[task]
    if task == "regression" and options.scale and output in ("softmax", "sigmoid", "tanh", "relu", "step"):
        raise ValueError(f"a {output} output cannot reach scaled regression targets; use output 'identity'")
    if output == "softmax" and task == "multilabel":
        raise ValueError("a softmax output gives each row one label; use output 'sigmoid' for several")
    shared = {
        name: getattr(options, name) for name in ("activation", "loss", "init", "dtype", "precision", "seed")
    }
    width = 2 if task == "binary" and output == "softmax" else outputs
    return {"sizes": [inputs, *hidden, width], "output": output, **shared}


def plan(options: Options, rows: int, inputs: int) -> Plan:
    if options.schedule == UNSAVED_SCHEDULE:
        raise ValueError(
            "this model was trained with a schedule function, which a file cannot hold; "
            "give it again with model.set_options(schedule=...)"
        )
    batch_size: Any = options.batch_size
    if batch_size == "auto":
        batch_size = 32 if rows < 4000 else 64 if rows < 12_000 else 128 if rows < 200_000 else 512
    steps = math.ceil(rows / (batch_size or rows))
    epochs = options.epochs or max(
        min(EPOCHS, MOST_SAMPLES // rows), min(MOST_EPOCHS, math.ceil(LEAST_STEPS / steps)), LEAST_EPOCHS
    )
    settings = Settings(
        batch_size,
        _optimizer(options, inputs),
        options.l2,
        options.shuffle,
        DROPOUT if options.dropout is None else options.dropout,
        options.clip_norm,
        Schedule(options.schedule),
    )
    return Plan(settings, epochs, options.patience or max(10, epochs // 2))


def _optimizer(options: Options, inputs: int) -> Optimizer:
    if not isinstance(options.optimizer, str):
        return options.optimizer
    decay = options.weight_decay
    if options.optimizer == "adam":
        lr = options.lr or ADAM_RATE
        return Adam(lr, weight_decay=WEIGHT_DECAY if decay is None else decay)
    momentum = 0.9 * (options.optimizer == "momentum") if options.momentum is None else options.momentum
    return SGD(options.lr or 0.1 * (1 - momentum), momentum, weight_decay=decay or 0.0)
