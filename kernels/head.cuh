// What the output layer's formulas read: Z, or under softmax Z - log Σ exp Z. LANES lanes share a row.
#include "work.cuh"

template <class Out, int LANES>
struct HeadRow {
    const real* z;
    int row, lane;
    bool inside;  // lanes past the last row repeat it, because shuffles need the whole warp
    real largest = 0, log_sum = 0;

    DEVICE HeadRow(const Work& work, const real* matrix, int warp_row) {
        const int wanted = warp_row + work.rank % WARP / LANES;
        inside = wanted < work.rows;
        row = work.first_row + lesser(wanted, work.rows - 1);
        lane = work.rank & (LANES - 1);
        z = Out::row(matrix, row);
        if constexpr (SOFTMAX) {
            largest = z[0];
            for (int unit = lane; unit < Out::UNITS; unit += LANES) largest = fmax(largest, z[unit]);
#pragma unroll
            for (int distance = LANES / 2; distance > 0; distance /= 2)
                largest = fmax(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
            real sum = 0;
            for (int unit = lane; unit < Out::UNITS; unit += LANES) sum += exp(z[unit] - largest);
            log_sum = log(sum_over_lanes<LANES>(sum));
        }
    }

    DEVICE real input(int unit) const { return SOFTMAX ? z[unit] - largest - log_sum : z[unit]; }

    static DEVICE int first_of_warp(const Work& work) { return work.rank / WARP * (WARP / LANES); }
};
