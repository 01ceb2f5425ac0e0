"""The "cupy" device: CuPy's arrays and products, with gpunn's elementwise kernels."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpunn.architecture import Architecture
from gpunn.backends.cuda.elementwise import Elementwise
from gpunn.backends.cuda.gpu import Gpu
from gpunn.backends.exchange import adopt, on_gpu
from gpunn.backends.interface import Backend, Engine
from gpunn.backends.operations import Array
from gpunn.backends.plain import PlainEngine
from gpunn.expression import Formula


class CupyBackend(Backend):
    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name, self.gpu, self.xp = name, gpu, gpu.cupy
        self.description = f"{gpu.name} (sm_{gpu.limits.capability}), CuPy {gpu.cupy.__version__}"
        self._elementwise = Elementwise(gpu)

    def activate(self) -> AbstractContextManager[Any]:
        return self.gpu.activate()

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        with self.activate():
            array = adopt(x)
            if on_gpu(array):
                return self.xp.asarray(array, dtype, order="C")
            native = np.dtype(array.dtype if dtype is None else dtype).newbyteorder("=")
            return self.gpu.upload(super().asarray(array, native))

    def to_numpy(self, x: Any) -> np.ndarray:
        with self.activate():
            return super().to_numpy(x)

    def synchronize(self) -> None:
        # Waiting for the whole device would fail, and spoil the capture, while any thread is capturing.
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()

    def evaluate(self, formula: Formula, *inputs: Any) -> tuple[Array, ...]:
        with self.activate():
            return self._elementwise.evaluate(formula, inputs)

    def sigmoid(self, z: Array, out: Array, prime: bool) -> None:
        with self.activate():
            self._elementwise.sigmoid(z, out, prime)

    def engine(self, architecture: Architecture) -> Engine:
        engine = PlainEngine(self, architecture)
        engine.flops_per_second, engine.seconds_per_operation = 2e11, 100e-6
        return engine
