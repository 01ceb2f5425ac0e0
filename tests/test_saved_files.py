"""Files in each format that has been written must go on opening, whole. Never write these again."""

from pathlib import Path

import pytest

import gpunn

SAVED = Path(__file__).parent / "saved"


def test_a_network_in_format_1_predicts_and_trains_on_as_it_did():
    net = gpunn.load(SAVED / "format-1-network.safetensors", "numpy")
    assert net.forward([[0.5, -1, 2]])[0] == pytest.approx([0.8808167217524148, 0.1191832782475853])
    assert net.fit([[0.5, -1, 2]], [1], 2).loss == pytest.approx([2.1270928173493315, 2.1189753135970446])


def test_a_model_in_format_1_predicts_as_it_did():
    model = gpunn.load(SAVED / "format-1-model.safetensors", "numpy")
    rows = [
        {"day": "2023-01-01", "size": 1729.37, "town": "NA", "member": False},
        {"day": "2023-01-06", "size": -356.59, "town": "Zürich", "member": False},
    ]
    assert model.predict(rows) == pytest.approx([139.3429284875148, 113.85735125130664])
    assert len(model.history.loss) == 3
