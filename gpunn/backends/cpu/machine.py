"""The vector registers of the processor that Numba compiles for, and the tile that fills them."""

import numpy as np
from numba.core.registry import cpu_target

TRIPLE, PROCESSOR, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(_features.split(","))
IS_X86 = TRIPLE.startswith("x86_64")

if "+avx512f" in FEATURES:
    INSTRUCTIONS, VECTOR_BYTES, _registers = "AVX-512", 64, 32
elif "+avx" in FEATURES:
    INSTRUCTIONS, VECTOR_BYTES, _registers = "AVX2" if "+avx2" in FEATURES else "AVX", 32, 16
elif TRIPLE.startswith(("aarch64", "arm64")):
    INSTRUCTIONS, VECTOR_BYTES, _registers = "NEON", 16, 32
else:
    INSTRUCTIONS, VECTOR_BYTES, _registers = "128-bit vectors", 16, 16

# A tile's sums take three quarters of the registers; its operands take the rest.
TILE_ROWS = 6
TILE_VECTORS = _registers // 8
CACHE_LINE = 64


def lanes_of(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize
