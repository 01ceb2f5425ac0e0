import numpy as np
import pytest

import gpunn
from tests.helpers import assert_close, flat, problem

SIZES = [4, 6, 3]


@pytest.mark.parametrize(("rows", "batch_size"), [(9, 4), (9, None)])
def test_each_member_equals_its_solo_run(device, rows, batch_size):
    X, y = problem(SIZES, rows)
    shape = {"activation": "tanh", "output": "softmax", "device": device}
    options = {
        "epochs": 2,
        "batch_size": batch_size,
        "dropout": 0.2,
        "validation": (X, y),
        "schedule": "cosine",
    }
    optimizer = gpunn.SGD(1, 0.9)
    members = gpunn.sweep(
        X, y, SIZES, seed=range(2), lr=[0.1, 0.3], l2=0.5, optimizer=optimizer, **shape, **options
    )
    assert [(m.seed, m.lr, m.l2) for m in members] == [
        (0, 0.1, 0.5),
        (0, 0.3, 0.5),
        (1, 0.1, 0.5),
        (1, 0.3, 0.5),
    ]
    for member in members:
        solo = gpunn.Network(SIZES, seed=member.seed, **shape)
        history = solo.fit(X, y, optimizer=gpunn.SGD(member.lr, 0.9), l2=member.l2, **options)
        assert_close(flat(member.network), flat(solo), 1e-5)
        assert_close(member.history.loss + member.history.val_loss, history.loss + history.val_loss, 1e-5)


def test_one_that_diverges_does_not_stop_the_others(device):
    X, y = problem(SIZES, 9)
    shape = {"activation": "identity", "output": "identity", "device": device}
    wild, calm = gpunn.sweep(
        X, y, SIZES, lr=[1e9, 0.01], optimizer=gpunn.SGD(1), epochs=3, batch_size=2, **shape
    )
    assert isinstance(wild.error, gpunn.DivergenceError)
    assert np.array_equal(flat(wild.network), flat(gpunn.Network(SIZES, **shape)))
    assert (calm.error, len(calm.history.loss)) == (None, 3)
    assert min([wild, calm], key=lambda member: member.loss) is calm


def test_batches_too_large_for_one_step():
    X, y = problem([2000, 3], 2500)
    (member,) = gpunn.sweep(X, y, [2000, 3], epochs=2, batch_size=None, device="cpu")
    solo = gpunn.Network([2000, 3], device="cpu")
    assert solo.engine.max_rows < len(X)
    assert member.history.loss == solo.fit(X, y, 2, None).loss


@pytest.mark.parametrize(
    "options", [{"lr": []}, {"lr": [0.1, -1]}, {"seed": "1"}, {"l2": [np.nan]}, {"epochs": 0}]
)
def test_a_bad_value_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gpunn.sweep(*problem(SIZES, 4), SIZES, device="numpy", **options)
