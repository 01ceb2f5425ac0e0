"""The CPU backend."""

from gpunn.backends.interface import Backend
from gpunn.errors import BackendUnavailableError


def open_cpu() -> Backend:
    raise BackendUnavailableError("cpu", "this version has no compiled backend", "Use device='numpy'.")
