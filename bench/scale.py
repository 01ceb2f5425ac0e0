"""Every public function and command at a usual size, and at ten times the rows, columns, classes and depth.

python bench/scale.py [--rows 10000] [--only WORD]

A cell is the time of one call, then the peak of what Python and NumPy allocated during another. DuckDB's and
ONNX's own memory is not counted. Commands run in this process, so their times leave out Python's start.
"""

import argparse
import contextlib
import logging
import os
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import gpunn
from gpunn import cli

WIDTH, EPOCHS, BATCH_SIZE, DEVICE = 64, 2, 128, "cpu"


class Size(NamedTuple):
    rows: int
    columns: int = 20
    classes: int = 10
    depth: int = 2


def command(line: str) -> None:
    with (
        Path(os.devnull).open("w") as null,
        contextlib.redirect_stdout(null),
        contextlib.redirect_stderr(null),
    ):
        try:
            cli.main(line.split())
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"gpunn {line} failed; run it to see why") from stop


def calls(size: Size) -> dict[str, Callable[[], Any]]:
    """Writes its files to the current folder."""
    random = np.random.default_rng(0)
    y = np.arange(size.rows) % size.classes
    centres = random.standard_normal((size.classes, size.columns), np.float32)
    X = centres[y] + random.standard_normal((size.rows, size.columns), np.float32)
    frame = pd.DataFrame(X.round(3)).add_prefix("x").assign(label=[f"class {label}" for label in y])
    frame.to_csv("data.csv", index=False)
    np.save("X.npy", X)
    np.save("y.npy", y)
    hidden = [WIDTH] * size.depth
    sizes, kind = [size.columns, *hidden, size.classes], {"activation": "relu", "output": "softmax"}
    new_network = partial(gpunn.Network, sizes, device=DEVICE, **kind)
    run = {"epochs": EPOCHS, "batch_size": BATCH_SIZE}
    new_model = partial(gpunn.Model, hidden, "classification", device=DEVICE, **run)
    network, arrays, table = new_network(), new_model().fit(X, y), new_model().fit(frame, "label")
    table.save("model")
    estimator = {
        "max_iter": EPOCHS,
        "batch_size": BATCH_SIZE,
        "random_state": 0,
        "device": DEVICE,
        "hidden_layer_sizes": hidden,
    }
    classifier = gpunn.MLPClassifier(**estimator).fit(X, y)
    on, layers = f"--device {DEVICE}", ",".join(map(str, hidden))
    shape = f"{on} --hidden {layers} --task classification"
    train = f"{shape} --epochs {EPOCHS} --batch-size {BATCH_SIZE} --out trained"
    study = {"batch_sizes": [32, 256], "devices": DEVICE, "budget": 0.3, "throughput_only": True}
    return {
        "sigmoid": lambda: gpunn.sigmoid(X),
        "sigmoid_prime": lambda: gpunn.sigmoid_prime(X),
        "Network": new_network,
        "Network.fit": lambda: new_network().fit(X, y, **run),
        "Network.forward": lambda: network.forward(X),
        "Network.predict": lambda: network.predict(X),
        "Network.cost": lambda: network.cost(X, y),
        "Network.gradients": lambda: network.gradients(X, y),
        "Network.diagnose": lambda: network.diagnose(X, y),
        "Network.save": lambda: network.save("network"),
        "check_gradients": lambda: gpunn.check_gradients(network, X[:10], y[:10]),
        "sweep, 4 networks": lambda: gpunn.sweep(X, y, sizes, seed=range(4), device=DEVICE, **run, **kind),
        "study_batch_sizes, 0.3 s": lambda: gpunn.study_batch_sizes(X, y, hidden=hidden, **study),
        "read_table": lambda: gpunn.read_table("data.csv"),
        "Model.fit, array": lambda: new_model().fit(X, y),
        "Model.fit, DataFrame": lambda: new_model().fit(frame, "label"),
        "Model.partial_fit": lambda: arrays.partial_fit(X, y),
        "Model.predict, array": lambda: arrays.predict(X),
        "Model.predict, DataFrame": lambda: table.predict(frame),
        "Model.predict_proba": lambda: arrays.predict_proba(X),
        "Model.evaluate": lambda: arrays.evaluate(X, y),
        "Model.save": lambda: table.save("model"),
        "Model.export": lambda: table.export("model.onnx"),
        "load": lambda: gpunn.load("model", DEVICE),
        "MLPClassifier.fit": lambda: gpunn.MLPClassifier(**estimator).fit(X, y),
        "MLPClassifier.predict": lambda: classifier.predict(X),
        "MLPRegressor.fit": lambda: gpunn.MLPRegressor(**estimator).fit(X, X[:, 0]),
        "gpunn train, CSV": partial(command, f"train data.csv {train}"),
        "gpunn train, .npy": partial(command, f"train X.npy {train}"),
        "gpunn predict": partial(command, f"predict model data.csv {on}"),
        "gpunn evaluate": partial(command, f"evaluate model data.csv {on}"),
        "gpunn export": partial(command, "export model model.onnx"),
        "gpunn bench, 0.3 s": partial(
            command, f"bench X.npy {shape} --throughput-only --budget 0.3 --batch-sizes 32,256"
        ),
        "gpunn doctor": partial(command, "doctor"),
    }


def measure(call: Callable[[], Any]) -> str:
    """Tracing slows a call, so the time is that of a second one."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.perf_counter()
    call()
    milliseconds = 1000 * (time.perf_counter() - start)
    return f"{milliseconds:,.{1 if milliseconds < 10 else 0}f} ms, {peak / 1e6:,.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--only", default="", help="the calls with this in their name")
    options = parser.parse_args()
    usual = Size(options.rows)
    sizes = {"usual": usual} | {
        f"10 x {name}": usual._replace(**{name: 10 * value}) for name, value in usual._asdict().items()
    }
    warnings.simplefilter("ignore")  # of runs that are too short to converge
    logging.disable()
    cells: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for size in sizes.values():
            for name, call in calls(size).items():
                if options.only in name:
                    if size is usual:
                        call()  # so that imports do not count as its memory
                    cells.setdefault(name, []).append(measure(call))
    print(
        f"The usual size is {usual.rows:,} rows, {usual.columns} columns, {usual.classes} classes and "
        f"{usual.depth} hidden layers of {WIDTH}. Training is {EPOCHS} epochs in batches of {BATCH_SIZE}.\n"
    )
    for row in (["call", *sizes], ["---"] * (1 + len(sizes)), *([name, *c] for name, c in cells.items())):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
