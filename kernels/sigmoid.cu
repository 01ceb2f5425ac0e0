// σ(z) and σ′(z) of a whole array. `sigmoid_value` and `sigmoid_slope` are printed from
// gpunn/formulas/activations.py: with e = exp(-|z|), σ = (z < 0 ? e : 1) / (1 + e) and σ′ = e / (1 + e)².
//
// Memory bandwidth is the limit, so each thread has PACKS independent 16-byte loads in flight.
// `out` may be `z` itself.
#include "memory.cuh"

constexpr int PER_PACK = 16 / sizeof(real);

template <bool PRIME>
DEVICE real sigmoid_of(real z) {
    real result[1];
    PRIME ? sigmoid_slope({z}, result) : sigmoid_value({z}, result);
    return result[0];
}

// A block takes THREADS * PACKS * PER_PACK of the `count` values, N at a time.
template <bool PRIME, int N>
DEVICE void sigmoid_in_packs(const real* z, real* out, long long count) {
    constexpr int LOADS = PACKS * PER_PACK / N;
    const long long first = ((long long)blockIdx.x * THREADS * LOADS + threadIdx.x) * N;
    Pack<N> values[LOADS] = {};
#pragma unroll
    for (int k = 0; k < LOADS; ++k)
        if (first + k * THREADS * N < count) values[k] = load<N>(z + first + k * THREADS * N);
#pragma unroll
    for (int k = 0; k < LOADS; ++k) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[k].at[i] = sigmoid_of<PRIME>(values[k].at[i]);
        if (first + k * THREADS * N < count) store(out + first + k * THREADS * N, values[k]);
    }
}

template <bool PRIME>
DEVICE void sigmoid_of_array(const real* z, real* out, long long count) {
    // A slice may start anywhere. Packs are possible only if both arrays reach a boundary together.
    const int offset = (unsigned long long)z % 16;
    if (offset != (unsigned long long)out % 16) return sigmoid_in_packs<PRIME, 1>(z, out, count);
    const int to_boundary = (16 - offset) % 16 / sizeof(real);
    const long long head = to_boundary < count ? to_boundary : count;
    const long long body = (count - head) / PER_PACK * PER_PACK;
    sigmoid_in_packs<PRIME, PER_PACK>(z + head, out + head, body);
    if (blockIdx.x == 0 && threadIdx.x < count - body) {
        const long long loose = threadIdx.x < head ? threadIdx.x : body + threadIdx.x;
        out[loose] = sigmoid_of<PRIME>(z[loose]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sigmoid(const real* z, real* out, long long count) {
    sigmoid_of_array<false>(z, out, count);
}

extern "C" __global__ void __launch_bounds__(THREADS) sigmoid_prime(const real* z, real* out, long long count) {
    sigmoid_of_array<true>(z, out, count);
}
