// What every operation of a step is given. `Step` and `Feed` are printed from gpunn/backends/cuda/feed.py.
//
// The operations do not know where their matrices lie or who else is running: the persistent kernel gives
// them shared memory and one block, and a graph's kernels give them global memory and a share of the grid.
#include "memory.cuh"

// The columns of a layer's activations, and of the next layer's weights. Column UNITS holds 1 in the
// activations and the bias in the weights, so the products add the bias and do BP3 with no code of their own.
// From there to PADDED both hold zeros.
template <int UNITS_, int STRIDE_>
struct Width {
    static constexpr int UNITS = UNITS_, PADDED = (UNITS_ + 4) / 4 * 4, STRIDE = STRIDE_;

    template <class T>
    static DEVICE T* row(T* matrix, int index) {
        return matrix + (long long)index * STRIDE;
    }

    static DEVICE real padding(int column) { return column == UNITS ? real(1) : real(0); }
};

struct Work {
    const Feed* feed;
    int position;  // of the step in `feed->steps`
    Step step;
    int rank, threads;    // this thread among those that share the operation; they are whole warps
    int first_row, rows;  // their rows. Those from `step.rows` on repeat the last real row, with no error
    real loss;            // this thread's share of the step's loss
};

// What gather notes about a row of the batch, so that BP1 need not wait for it.
struct Sample {
    int source, label;
    real weight;
};

// The block's share of the loss, in two halves with a barrier between them.
DEVICE void post_loss(real loss, real* of_warps) {
    loss = sum_over_lanes<WARP>(loss);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = loss;
}

DEVICE real collect_loss(const real* of_warps) {
    real sum = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / WARP; ++warp) sum += of_warps[warp];
    return sum;
}
