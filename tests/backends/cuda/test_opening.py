"""Probing, choosing a card, and running out of memory."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpunn
from gpunn.backends import first_usable
from gpunn.backends.cuda import open_gpu, probe
from gpunn.backends.cuda.ways import Way
from tests import emulator
from tests.backends.cuda.cases import assert_trains_like_the_reference
from tests.helpers import assert_close, flat, problem

SIZES = [5, 7, 3]


def refusal(device="cuda"):
    with pytest.raises(gpunn.BackendUnavailableError) as caught:
        open_gpu(device)
    return caught.value


def raiser(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("status", "vendor", "cause", "remedy", "present"),
    [
        (None, "0x8086", "no NVIDIA GPU", "device='cpu'", False),
        (34, "0x8086", "no NVIDIA GPU", "device='cpu'", False),
        (None, "0x10de", "no driver", "Install the driver", True),
        (100, "0x10de", "shows no GPU", "CUDA_VISIBLE_DEVICES", False),
        (804, "0x10de", "error 804", "restart", True),
        (999, "0x8086", "error 999", "nvidia-smi", False),
    ],
)
def test_trouble_with_the_driver(monkeypatch, tmp_path, status, vendor, cause, remedy, present):
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text(f"{vendor}\n")
    (tmp_path / "card/class").write_text("0x030200\n")
    driver = SimpleNamespace(cuInit=lambda _: status)
    monkeypatch.setattr(probe, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(probe, "load_driver", (lambda: driver) if status else raiser(OSError()))
    error = refusal()
    assert (cause in error.cause, remedy in error.remedy, error.hardware_present) == (True, True, present)


def test_a_gpu_without_cupy_makes_auto_warn(emulated, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.warns(RuntimeWarning, match=r"CuPy is not installed.*cuda13.*Using 'numpy'"):
            assert first_usable.__wrapped__(("cuda", "cupy", "numpy")).name == "numpy"


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("CUDA_ERROR_NO_BINARY_FOR_GPU"), "pip install"),
        (RuntimeError("cudaErrorInsufficientDriver"), "Update the NVIDIA driver"),
        (RuntimeError("cudaErrorMemoryAllocation: out of memory"), "Free the GPU's memory"),
    ],
)
def test_cupy_that_imports_but_cannot_launch(emulated, monkeypatch, error, remedy):
    monkeypatch.setattr(emulator.launching.RawKernel, "__call__", raiser(error))
    found = refusal("cupy")
    assert (str(error) in found.cause, remedy in found.remedy, found.hardware_present) == (True, True, True)


def test_a_kernel_that_does_nothing_fails_the_probe(emulated, monkeypatch):
    monkeypatch.setattr(emulator.launching.RawKernel, "__call__", lambda *_, **__: None)
    assert "for a matrix of ones" in refusal().cause


def test_a_card_that_is_not_there(emulated):
    assert "shows 2 GPUs" in refusal("cuda:2").cause


def test_a_forked_process_is_told_to_spawn(emulated):
    net = gpunn.Network(SIZES, device="cuda")
    net.backend.gpu._process += 1
    with pytest.raises(gpunn.BackendUnavailableError, match="'spawn'"):
        net.fit(*problem(SIZES, 4))


def test_auto_never_chooses_the_emulator(emulated):
    assert gpunn.get_backend().xp is np


@pytest.mark.parametrize(("device", "way"), [("cupy:1", None), *(("cuda:1", way) for way in Way)])
def test_everything_happens_on_the_card_that_was_asked_for(emulated, device, way):
    gpunn.get_backend(device).way = way
    net, reference = (gpunn.Network(SIZES, "tanh", "softmax", device=name) for name in (device, "numpy"))
    X, y = problem(SIZES, 9)
    elsewhere = gpunn.get_backend("cupy:0").asarray(X)
    for each, features in ((net, elsewhere), (reference, X)):
        each.fit(features, y, 1, 4, gpunn.SGD(0.1), validation=(X, y), sample_weight=np.arange(9))
    assert net.engine.parameters.device.id == 1
    assert net.predict(elsewhere).device.id == 0
    assert_close(flat(net), flat(reference), 2e-5)
    assert_close(net.diagnose(X, y)[0].mean_slope, reference.diagnose(X, y)[0].mean_slope, 2e-5)
    assert gpunn.sigmoid(net.backend.asarray(X)).device.id == 1


def test_a_dlpack_array_on_the_gpu_is_read_where_it_lies(emulated):
    net = gpunn.Network(SIZES, device="cuda")
    X, y = map(net.backend.asarray, problem(SIZES, 9))
    tensor = SimpleNamespace(__dlpack__=X.__dlpack__, __dlpack_device__=X.__dlpack_device__)
    assert net.dataset(tensor, y).x.data.ptr == X.data.ptr


@pytest.mark.parametrize(("device", "way"), [("cupy", None), ("cuda", Way.GRAPH)])
def test_lack_of_memory_names_the_size_and_leaves_the_model_whole(emulated, device, way):
    gpunn.get_backend(device).way = way
    net = gpunn.Network(SIZES, "tanh", "softmax", device=device)
    before, emulated.largest_allocation = flat(net), 50_000
    for rows, size in ((5000, "100,000"), (2000, r"\d\d,000")):  # the data, and then a batch's activations
        with pytest.raises(MemoryError, match=rf"allocating {size} bytes.*smaller batch_size"):
            net.fit(*problem(SIZES, rows), 1, None)
        assert np.array_equal(flat(net), before)
    assert np.isfinite(net.fit(*problem(SIZES, 9), 1, 4).loss[0])


def test_without_cublas_wide_layers_warn_and_still_train(emulated, monkeypatch):
    monkeypatch.setattr(emulator.cublas, "create", raiser(RuntimeError("libcublas.so.13 was not found")))
    gpunn.get_backend("cuda").way = Way.CUBLAS
    with pytest.warns(RuntimeWarning, match=r"libcublas.*pip install"):
        assert_trains_like_the_reference(SIZES, *problem(SIZES, 9), batch_size=4)


def run_without_a_gpu(code):
    hide = "from gpunn.backends.cuda import probe; import ctypes; probe.PCI_DEVICES /= 'none'\n"
    hide += "probe.load_driver = lambda: ctypes.CDLL('no such driver')\n"
    command = [sys.executable, "-W", "error", "-c", hide + code]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)


def test_auto_with_no_driver_is_quiet_and_never_imports_cupy():
    result = run_without_a_gpu(
        "import sys, gpunn; backend = gpunn.backends.first_usable(('cuda', 'cupy', 'numpy'))\n"
        "print(backend.name, 'cupy' in sys.modules)"
    )
    assert (result.stdout, result.stderr) == ("numpy False\n", "")


@pytest.mark.parametrize(("flags", "outcome"), [([], "1 skipped"), (["--require-gpu"], "1 error")])
def test_require_gpu_turns_skips_into_failures(flags, outcome):
    test = "tests/backends/test_suite.py::test_the_backend_moves_arrays_both_ways[gpu-cupy]"
    result = run_without_a_gpu(f"import pytest; raise SystemExit(pytest.main({['-q', test, *flags]}))")
    assert outcome in result.stdout
    assert result.returncode == len(flags)
