// Ends a run of `count` steps: adds up the blocks' shares of each step's loss, and moves the feed on, so that
// a graph's next replay finds the next steps. It is one block, so nothing else reads the feed meanwhile.
#include "work.cuh"

// The last thing that a block of a step's kernels does, if it has a share of the loss.
DEVICE void leave_loss(const Work& work, real* shares) {
    real* of_warps = reinterpret_cast<real*>(shared_memory);
    post_loss(work.loss, of_warps);
    __syncthreads();
    if (threadIdx.x == 0) shares[blockIdx.x] = collect_loss(of_warps);
}

extern "C" __global__ void __launch_bounds__(THREADS)
finish_steps(Feed* feed, const real* shares, int shares_per_step, int count) {
    const int lane = threadIdx.x % WARP;
    for (int step = threadIdx.x / WARP; step < count; step += THREADS / WARP) {
        double sum = 0;
        for (int index = lane; index < shares_per_step; index += WARP) sum += shares[step * shares_per_step + index];
        sum = sum_over_lanes<WARP>(sum);
        if (lane == 0) feed->losses[step] = sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) feed->steps += count, feed->losses += count;
}
