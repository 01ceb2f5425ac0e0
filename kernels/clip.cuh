// CLIP: the factor that shortens the whole gradient to the step's limit, in two parts and with no atomics.
// Squares are summed in float64, because the gradients that need clipping are those that overflow float32.
#include "work.cuh"

// WARPS warps each leave a partial sum. The gradient's padding is zero.
template <long long SIZE, int WARPS>
DEVICE void sum_squares(const Work& work, const real* gradient, real* partial_sums) {
    if (work.rank >= WARPS * WARP) return;
    double sum = 0;
    for (long long index = 4 * work.rank; index < SIZE; index += 4 * WARPS * WARP) {
        const Pack<4> g = load<4>(gradient + index);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum += double(g.at[i]) * g.at[i];
    }
    sum = sum_over_lanes<WARP>(sum);
    if (work.rank % WARP == 0) reinterpret_cast<double*>(partial_sums)[work.rank / WARP] = sum;
}

template <int WARPS>
DEVICE void clip_factor(const Work& work, const real* partial_sums, real* factor) {
    if (work.rank >= WARP) return;
    double sum = 0;
    for (int warp = work.rank; warp < WARPS; warp += WARP) sum += reinterpret_cast<const double*>(partial_sums)[warp];
    const double norm = sqrt(sum_over_lanes<WARP>(sum)), limit = work.step.clip;
    if (work.rank == 0) *factor = norm <= limit ? real(1) : real(limit / norm);
}
