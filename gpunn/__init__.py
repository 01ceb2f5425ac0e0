"""Fast, checked training of fully connected networks on NVIDIA GPUs and on the CPU."""

from gpunn import math
from gpunn.backends import get_backend
from gpunn.elementwise import sigmoid, sigmoid_prime
from gpunn.errors import BackendUnavailableError, DivergenceError
from gpunn.formulas.activations import Activation
from gpunn.gradient_check import check_gradients
from gpunn.loading import load
from gpunn.network import History, Network
from gpunn.optimizers import SGD, Adam
from gpunn.version import __version__

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "BackendUnavailableError",
    "DivergenceError",
    "History",
    "Network",
    "__version__",
    "check_gradients",
    "get_backend",
    "load",
    "math",
    "sigmoid",
    "sigmoid_prime",
]
