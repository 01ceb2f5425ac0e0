import warnings

import pytest


@pytest.fixture(scope="session")
def real_cupy():
    """CuPy itself, which imports without a GPU."""
    with warnings.catch_warnings(action="ignore"):  # it warns when it finds no CUDA toolkit
        return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture(scope="session")
def nvrtc(real_cupy):
    try:
        real_cupy.cuda.nvrtc.getVersion()
    except RuntimeError:
        pytest.skip("needs the NVRTC wheel")
    return real_cupy.cuda.nvrtc
