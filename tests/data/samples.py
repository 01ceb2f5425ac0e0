"""Small data sets that the tests make for themselves."""

import csv
import gzip
import io
from datetime import date, timedelta

import numpy as np

HEADER = ["day", "size", "town", "member", "price"]
TOWNS = {"Zürich": 0, "NA": 40, "New York, NY": 80}


def sales(count=120, seed=0):
    """Rows whose price follows from the other columns."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        size, town = round(float(random.uniform(-500, 3000)), 2), list(TOWNS)[random.integers(3)]
        member = bool(random.integers(2))
        price = round(size / 20 + TOWNS[town] + 30 * member, 2)
        rows.append([date(2023, 1, 1) + timedelta(5 * index), size, town, member, price])
    return rows


def as_csv(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def write_csv(path, rows):
    path.write_text(as_csv(rows), encoding="utf-8")
    return path


def blobs(count=300, features=4, classes=3, seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(count) % classes
    return 4 * np.eye(classes, features)[y] + random.standard_normal((count, features)), y


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def write_idx_folder(folder):
    """Images of 2 x 3 in which the class is the brightest pixel."""
    folder.mkdir(exist_ok=True)
    for prefix, count in (("train", 200), ("t10k", 33)):
        X, y = blobs(count, 6)
        images = (20 * X + 80).clip(0, 255).reshape(-1, 2, 3)
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(y)))
    return folder
