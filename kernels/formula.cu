// Any one formula, applied elementwise: what the "cupy" device runs between its matrix products.
#include "memory.cuh"

struct Operands {
    const real* arrays[INPUTS];  // null where the input is a scalar
    real* results[OUTPUTS];
    real scalars[INPUTS];
};

extern "C" __global__ void __launch_bounds__(THREADS) apply_formula(Operands operands, long long count) {
    const long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    real inputs[INPUTS], outputs[OUTPUTS];
#pragma unroll
    for (int i = 0; i < INPUTS; ++i)
        inputs[i] = operands.arrays[i] ? operands.arrays[i][index] : operands.scalars[i];
    formula(inputs, outputs);
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) operands.results[i][index] = outputs[i];
}
