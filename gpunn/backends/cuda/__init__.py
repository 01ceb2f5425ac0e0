"""The GPU backends."""

from gpunn.backends.interface import Backend
from gpunn.errors import BackendUnavailableError


def open_gpu(device: str) -> Backend:
    raise BackendUnavailableError(device, "this version has no GPU backend", "Use device='cpu'.")
