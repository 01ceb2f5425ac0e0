"""Worked examples whose results others have published."""

import numpy as np
import pytest

import gpunn


def test_mazurs_step_by_step_example(device):
    """Matt Mazur, A Step by Step Backpropagation Example. It leaves the biases as they are."""
    weights = [[[0.15, 0.2], [0.25, 0.3]], [[0.4, 0.45], [0.5, 0.55]]]
    biases = [[0.35, 0.35], [0.6, 0.6]]
    options = {"loss": "quadratic", "device": device, "dtype": "float64"}
    x, target = [[0.05, 0.1]], [[0.01, 0.99]]
    first_layer = gpunn.Network.from_weights(weights[:1], biases[:1], **options)
    net = gpunn.Network.from_weights(weights, biases, **options)

    assert first_layer.forward(x)[0] == pytest.approx([0.593269992, 0.596884378], abs=1e-9)
    assert net.forward(x)[0] == pytest.approx([0.75136507, 0.772928465], abs=1e-9)
    assert net.cost(x, target) == pytest.approx(0.298371109, abs=1e-9)
    history = net.fit(x, target, epochs=1, optimizer=gpunn.SGD(0.5))
    assert history.loss == pytest.approx([0.298371109], abs=1e-9)
    assert net.weights[0].ravel() == pytest.approx(
        [0.149780716, 0.19956143, 0.24975114, 0.29950229], abs=1e-8
    )
    assert net.weights[1].ravel() == pytest.approx(
        [0.35891648, 0.408666186, 0.51130127, 0.561370121], abs=1e-8
    )


def test_ngs_small_case(device):
    """The test case for exercise 4 of Andrew Ng's Machine Learning course. Its vectors are column-major."""
    values = np.arange(1, 19) / 10
    thetas = [values[:6].reshape(2, 3, order="F"), values[6:].reshape(4, 3, order="F")]
    net = gpunn.Network.from_thetas(thetas, device=device, dtype="float64")
    X, y = np.cos([[1, 2], [3, 4], [5, 6]]), np.array([4, 2, 3]) - 1

    def gradient(l2):
        return np.concatenate([d.ravel(order="F") for d in net.gradients(X, y, l2).thetas])

    assert [net.cost(X, y, l2) for l2 in (0, 3, 4)] == pytest.approx([7.407, 16.457, 19.474], abs=5e-4)
    assert gradient(0) == pytest.approx(
        [0.766138, 0.979897, -0.02754, -0.035844, -0.024929, -0.053862, 0.883417, 0.568762, 0.584668,
         0.598139, 0.459314, 0.344618, 0.256313, 0.311885, 0.478337, 0.36892, 0.259771, 0.322331],
        abs=1e-6,
    )  # fmt: skip
    assert gradient(4) == pytest.approx(
        [0.76614, 0.9799, 0.37246, 0.49749, 0.64174, 0.74614, 0.88342, 0.56876, 0.58467,
         0.59814, 1.92598, 1.94462, 1.98965, 2.17855, 2.47834, 2.50225, 2.52644, 2.72233],
        abs=1e-5,
    )  # fmt: skip


def test_a_perceptron_is_a_nand_gate_and_cannot_be_trained(device):
    gate = gpunn.Network.from_weights([[[-2, -2]]], [[3]], output="step", device=device)
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert gate.predict(X).tolist() == [1, 1, 1, 0]
    assert gate.forward([[1.5, 0]]).tolist() == [[0]]  # z = 0 does not fire
    for train in (gate.fit, gate.gradients):
        with pytest.raises(ValueError, match="no useful slope"):
            train(X, [1, 1, 1, 0])
