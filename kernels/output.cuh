// OUTPUT: the step's rows of `out`, which is (n, Out) with no padding, = the output activation of Z.
#include "head.cuh"

template <class Out, int LANES>
DEVICE void output(const Work& work, const real* z) {
    using Row = HeadRow<Out, LANES>;
    for (int base = Row::first_of_warp(work); base < work.rows; base += work.threads / LANES) {
        const Row head(work, z, base);
        if (!head.inside || head.row >= work.step.rows) continue;
        real* out = work.feed->out + ((long long)work.step.start + head.row) * Out::UNITS;
        for (int unit = head.lane; unit < Out::UNITS; unit += LANES) {
            real a[1];
            head_output({head.input(unit)}, a);
            out[unit] = a[0];
        }
    }
}
