from decimal import Decimal

import numpy as np
import pytest

import gpunn

FUNCTIONS = [gpunn.sigmoid, gpunn.sigmoid_prime]


def exact(z, prime):
    e = (-abs(Decimal(float(z)))).exp()
    return e / (1 + e) ** 2 if prime else (e if z < 0 else 1) / (1 + e)


@pytest.mark.parametrize(("prime", "ulps"), [(False, 4), (True, 8)])
@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 87.3), (np.float64, 708.3)])
def test_accuracy_wherever_the_result_is_normal(device, dtype, reach, prime, ulps):
    backend, random = gpunn.get_backend(device), np.random.default_rng(0)
    parts = [np.linspace(-reach, reach, 1501), random.normal(0, 3, 1500), random.normal(0, 1e-3, 101)]
    z = np.concatenate(parts).astype(dtype)
    out = backend.asarray(np.empty_like(z))
    backend.sigmoid(backend.asarray(z), out, prime)
    for value, result in zip(z, backend.to_numpy(out), strict=True):
        expected = exact(value, prime)
        assert abs(Decimal(float(result)) - expected) <= ulps * Decimal(float(np.spacing(dtype(expected)))), (
            value
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes(device, dtype):
    backend = gpunn.get_backend(device)
    z = backend.asarray(np.array([-np.inf, -1e4, 1e4, np.inf, 0, np.nan], dtype))
    np.testing.assert_array_equal(backend.to_numpy(gpunn.sigmoid(z)), [0, 0, 1, 1, 0.5, np.nan])
    np.testing.assert_array_equal(backend.to_numpy(gpunn.sigmoid_prime(z)), [0, 0, 0, 0, 0.25, np.nan])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_length_offset_and_strides(device, function):
    backend = gpunn.get_backend(device)
    z = backend.asarray(np.linspace(-5, 5, 72, dtype=np.float32))
    whole = backend.to_numpy(function(z))
    for view in (np.s_[:0], np.s_[:1], np.s_[1:], np.s_[3:22], np.s_[::-1], np.s_[::3]):
        result = function(z[view])
        assert type(result) is type(z)
        assert np.array_equal(backend.to_numpy(result), whole[view])
    assert np.array_equal(backend.to_numpy(function(z.reshape(8, 9).T)), whole.reshape(8, 9).T)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.s_[:40], np.s_[:40]),
        (np.s_[:40], np.s_[1:41]),
        (np.s_[:21], np.s_[41:62]),
        (np.s_[:20], np.s_[30:70:2]),
    ],
    ids=["same", "overlapping", "apart", "strided"],
)
def test_out(device, function, source, target):
    backend, expected = gpunn.get_backend(device), np.linspace(-5, 5, 72, dtype=np.float32)
    z = backend.asarray(expected.copy())
    expected[target] = backend.to_numpy(function(z[source]))
    out = z[target]
    assert function(z[source], out=out) is out
    assert np.array_equal(backend.to_numpy(z), expected)


def test_result_types():
    assert gpunn.sigmoid(0) == 0.5
    assert isinstance(gpunn.sigmoid(0), float)
    assert gpunn.sigmoid([0, 1]).dtype == np.float64
    assert gpunn.sigmoid(np.zeros(2, np.float16)).dtype == np.float32
    assert gpunn.sigmoid_prime(np.zeros((2, 1, 2), ">f4")).tolist() == [[[0.25, 0.25]]] * 2


@pytest.mark.parametrize("out", [np.zeros(3), np.zeros(2, int), [0, 0], np.broadcast_to(0.0, 2)])
def test_an_unfit_out_is_refused(out):
    with pytest.raises(ValueError, match="out "):
        gpunn.sigmoid(np.zeros(2), out=out)
