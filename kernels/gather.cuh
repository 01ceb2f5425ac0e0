// GATHER: A_0 = the step's rows of x, scaled and converted. x stays in the type `stored`, such as uint8.
// Loading and converting are apart, so that the persistent kernel can run a step between them.
#include "work.cuh"

DEVICE int source_of(const Feed* feed, const Step& step, int row) {
    const int position = step.start + lesser(row, step.rows - 1);
    return feed->order ? feed->order[position] : position;
}

DEVICE Sample fetch_sample(const Feed* feed, int source) {
    return {source, feed->labels ? feed->labels[source] : 0, feed->weights ? feed->weights[source] : real(1)};
}

template <class In>
DEVICE Pack<4, stored> fetch_features(const Feed* feed, int source, int column) {
    const stored* from = feed->x + (long long)source * In::UNITS + column;
    Pack<4, stored> raw = {};
    // A user's slice of an array need not be aligned.
    if (In::UNITS % 4 == 0 && (unsigned long long)feed->x % alignof(Pack<4, stored>) == 0) {
        if (column < In::UNITS) raw = load<4>(from);
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (column + i < In::UNITS) raw.at[i] = from[i];
    }
    return raw;
}

template <class In>
DEVICE void store_features(const Feed* feed, real* a, int row, int column, const Pack<4, stored>& raw) {
    const double *shift = feed->shift, *factor = feed->factor;
    Pack<4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        values.at[i] = column + i < In::UNITS ? real(raw.at[i]) : In::padding(column + i);
    if (shift) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (column + i < In::UNITS) values.at[i] = real((raw.at[i] - shift[column + i]) * factor[column + i]);
    }
    store(In::row(a, row) + column, values);
}

// AHEAD is 1 where a step's last kernel gathers for the next step.
template <class In, int AHEAD>
DEVICE void gather(const Work& work, real* a, real* samples) {
    constexpr int ACROSS = In::PADDED / 4;
    const Step step = AHEAD ? work.feed->steps[work.position + AHEAD] : work.step;
    for (int index = work.rank; index < work.rows * ACROSS; index += work.threads) {
        const int row = work.first_row + index / ACROSS, column = index % ACROSS * 4;
        const int source = source_of(work.feed, step, row);
        const Pack<4, stored> raw = fetch_features<In>(work.feed, source, column);
        if (column == 0) reinterpret_cast<Sample*>(samples)[row] = fetch_sample(work.feed, source);
        store_features<In>(work.feed, a, row, column, raw);
    }
}
