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

// Four values of x. Bytes stay in the word that they came in: taking it apart would wait for the load.
struct Features {
    static constexpr bool IN_WORD = X_IN_PACKS && sizeof(stored) == 1;
    Pack<4, stored> values;
    unsigned word;

    DEVICE stored at(int i) const { return IN_WORD ? stored(word >> 8 * i & 0xff) : values.at[i]; }
};

// The four values from `column` on, of a row of UNITS. Those past its end are zero.
template <int UNITS, class T>
DEVICE Pack<4, T> load_four(const T* row, int column) {
    if constexpr (X_IN_PACKS) return column < UNITS ? load<4>(row + column) : Pack<4, T>{};
    Pack<4, T> values = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (column + i < UNITS) values.at[i] = row[column + i];
    return values;
}

template <class In>
DEVICE Features fetch_features(const Feed* feed, int source, int column) {
    const stored* row = feed->x + (long long)source * In::UNITS;
    if constexpr (Features::IN_WORD)
        return {{}, column < In::UNITS ? *reinterpret_cast<const unsigned*>(row + column) : 0};
    else
        return {load_four<In::UNITS>(row, column), 0};
}

template <class In>
DEVICE void store_features(const Feed* feed, real* a, int row, int column, const Features& raw) {
    Pack<4> values;
    if (feed->shift) {
        const auto shift = load_four<In::UNITS>(feed->shift, column);
        const auto factor = load_four<In::UNITS>(feed->factor, column);
#pragma unroll
        for (int i = 0; i < 4; ++i) values.at[i] = real((raw.at(i) - shift.at[i]) * factor.at[i]);
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) values.at[i] = real(raw.at(i));
    }
    if (column + In::UNITS % 4 == In::UNITS) values.at[In::UNITS % 4] = 1;  // the bias's input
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
        const Features raw = fetch_features<In>(work.feed, source, column);
        if (column == 0) reinterpret_cast<Sample*>(samples)[row] = fetch_sample(work.feed, source);
        store_features<In>(work.feed, a, row, column, raw);
    }
}
