// The device version of src/transport/sinkhorn/cost_scale.rs, which explains it: the scale of the cost without outliers
// and penalties. One block of the team draws, sorts and reduces the samples.
#pragma once
#include "sinkhorn/problem.cuh"
#include "sinkhorn/solver/commands.cuh"

constexpr int MAX_SAMPLE_SIZE = 32768;
constexpr double MAX_INFLATION = 1.75;

// out[i * stride] = the sum of values[k * stride] for k <= i, by one block. The arrays may be the same.
DEVICE_NOINLINE void compute_prefix_sums(const double* values, double* out, i64 len, int stride) {
    const i64 chunk_len = div_ceil(len, BLOCK_THREADS);
    const i64 first = threadIdx.x * chunk_len;
    const i64 end = min_of(first + chunk_len, len);
    double sum = 0;
    for (i64 i = first; i < end; i++) {
        sum += values[i * stride];
    }
    Team::get_slot(0) = sum;
    __syncthreads();
    sum = 0;
#pragma unroll 8
    for (int thread = 0; thread < threadIdx.x; thread++) {
        sum += ((const double*)get_shared_memory())[thread];
    }
    for (i64 i = first; i < end; i++) {
        out[i * stride] = sum += values[i * stride];
    }
    __syncthreads();
}

// Draws indices that follow an input's weights, from the additive recurrence with an irrational step.
struct IndexSampler {
    // Null for uniform weights.
    const double* cumulative;
    i64 len;

    // The whole block must call it. `scratch` has an element for each weight.
    DEVICE static IndexSampler create(int input, double* scratch) {
        const Problem& problem = get_problem();
        const i64 len = problem.descriptor.inputs[input].operand.rows;
        if (problem.weights[input].equal_weight_count == len) {
            return {nullptr, len};
        }
        compute_prefix_sums(problem.descriptor.inputs[input].normalised_weights, scratch, len, 1);
        return {scratch, len};
    }

    DEVICE i64 draw(int sample_index, double step) const {
        const double unwrapped = fma(sample_index + 1.0, step, 0.5);
        const double position = unwrapped - floor(unwrapped);
        if (!cumulative) {
            return min_of<i64>(position * len, len - 1);
        }
        const double threshold = position * cumulative[len - 1];
        return find_partition_point(len - 1, [&](i64 i) { return cumulative[i] <= threshold; });
    }
};

struct alignas(16) SampleEntry {
    double cost, weight;
};

// A bitonic sort by cost, in one block. `len` is a power of two.
DEVICE void sort_entries(SampleEntry* entries, int len) {
    for (int size = 2; size <= len; size *= 2) {
        for (int distance = size / 2; distance > 0; distance /= 2) {
            __syncthreads();
#pragma unroll 4
            for (int pair = threadIdx.x; pair < len / 2; pair += BLOCK_THREADS) {
                const int index = 2 * pair - (pair & (distance - 1));
                const SampleEntry first = entries[index];
                const SampleEntry second = entries[index + distance];
                if (index & size ? first.cost < second.cost : first.cost > second.cost) {
                    entries[index] = second;
                    entries[index + distance] = first;
                }
            }
        }
    }
    __syncthreads();
}

// Finite entries in ascending order, each with the sum of the weights up to it.
struct CostSample {
    const SampleEntry* entries;
    int len;

    DEVICE double sum_leading_weights(int count) const {
        return count ? entries[count - 1].weight / entries[len - 1].weight : 0;
    }
    DEVICE int count_entries_up_to(double cutoff) const {
        return find_partition_point(len, [&](i64 index) { return entries[index].cost <= cutoff; });
    }

    DEVICE double find_quantile(double fraction) const {
        const double weight = fraction * entries[len - 1].weight;
        return entries[find_partition_point(len - 1, [&](i64 index) { return entries[index].weight < weight; })].cost;
    }

    DEVICE bool is_gap(int index, i64 min_side_len) const {
        const double above = entries[index + 1].cost;
        const double range = entries[index].cost - entries[0].cost;
        const double ratio = (above - entries[index].cost) / range;
        if (!(range > 0 && ratio >= 8 && index * log10(ratio) >= 4)) {
            return false;
        }
        const double lower_weight = sum_leading_weights(index + 1);
        const bool is_one_level =
            sum_leading_weights(count_entries_up_to(above + 0.75 * range)) - lower_weight >= (1 - lower_weight) / 3;
        const bool is_distant = ratio >= 1e3 && lower_weight * min_side_len >= 2;
        return (ratio >= 30 && lower_weight >= 0.75) || (COST_KERNEL == COST_MATRIX && (is_distant || is_one_level));
    }

    DEVICE double find_cutoff(i64 min_side_len) const {
        double negated_gap = -infinity();
        for (int index = threadIdx.x; index < len - 1 && isinf(negated_gap); index += BLOCK_THREADS) {
            negated_gap = is_gap(index, min_side_len) ? -index : negated_gap;
        }
        get_team().reduce_in(BLOCK_SCOPE, 0, negated_gap);
        if (!isinf(negated_gap)) {
            const double below = entries[int(-negated_gap)].cost;
            return below + 4 * (below - entries[0].cost);
        }
        const double range = len > 0 ? find_quantile(0.9) - find_quantile(0.1) : 0;
        return range > 0 ? find_quantile(0.5) + 3 * range : infinity();
    }

    // Costs are scaled by their largest magnitude, since their squares may overflow. No entry is read after the last
    // barrier, so the next sample may overwrite them.
    DEVICE_NOINLINE CostStatistics compute_statistics(double cutoff) const {
        const int count = count_entries_up_to(cutoff);
        const double unit = count ? fmax(fmax(-entries[0].cost, entries[count - 1].cost), 0x1p-1022) : 1;
        const double total = count ? entries[count - 1].weight : 0;
        auto compute_mean = [&](auto term) {
            double sum = 0;
            for (int index = threadIdx.x; index < count; index += BLOCK_THREADS) {
                sum += (entries[index].weight - (index ? entries[index - 1].weight : 0)) *
                       term(entries[index].cost / unit);
            }
            get_team().reduce_in(BLOCK_SCOPE, 1, sum);
            return sum / total;
        };
        const double mean = compute_mean([](double cost) { return cost; });
        const double deviation = unit * sqrt(compute_mean([&](double cost) { return (cost - mean) * (cost - mean); }));
        return {unit * mean, deviation, deviation};
    }
};

// Every pair if there are at most `count`, and otherwise `count` pairs that follow the weights.
DEVICE CostSample draw_sample(SampleEntry* entries, int count, const IndexSampler& rows, const IndexSampler& columns) {
    const Problem& problem = get_problem();
    const ProblemInput* inputs = problem.descriptor.inputs;
    const bool is_exhaustive = rows.len * columns.len <= count;
    count = min_of<i64>(count, rows.len * columns.len);
    int padded_count = 1;
    while (padded_count < count) {
        padded_count *= 2;
    }
    double finite_count = 0;
    for (int index = threadIdx.x; index < padded_count; index += BLOCK_THREADS) {
        SampleEntry entry = {};
        if (index < count) {
            const i64 i = is_exhaustive ? index / int(columns.len) : rows.draw(index, 0.7548776662466927);
            const i64 j = is_exhaustive ? index - i * columns.len : columns.draw(index, 0.5698402909980532);
            entry = {problem.evaluate_cost(0, i, 1, j),
                     is_exhaustive ? inputs[0].normalised_weights[i] * inputs[1].normalised_weights[j] : 1};
        }
        const bool is_kept = isfinite(entry.cost) && entry.weight > 0;
        entries[index] = is_kept ? entry : SampleEntry{infinity(), 0};
        finite_count += is_kept;
    }
    get_team().reduce_in(BLOCK_SCOPE, 1, finite_count);
    sort_entries(entries, padded_count);
    compute_prefix_sums(&entries->weight, &entries->weight, finite_count, 2);
    return {entries, int(finite_count)};
}

DEVICE bool is_out_of_range(const CostStatistics& measured) {
    const double magnitude = measured.deviation + fabs(measured.mean);
    return COST_KERNEL == COST_MATRIX && !(magnitude >= 1e-100 && magnitude <= 1e100);
}

DEVICE double estimate_noise(const CostStatistics& statistics) {
    const ProblemDescriptor& descriptor = get_problem().descriptor;
    const bool is_f32 =
        descriptor.inputs[0].operand.element_type == F32 && descriptor.inputs[1].operand.element_type == F32;
    return fmax((is_f32 ? 0x1p-21 : 1e-12) * fabs(statistics.mean), descriptor.is_cosine ? 1e-28 : 0);
}

DEVICE CostStatistics remove_outliers(const CostStatistics& measured, double* scratch) {
    const ProblemInput* inputs = get_problem().descriptor.inputs;
    const i64 n = inputs[0].operand.rows;
    const i64 m = inputs[1].operand.rows;
    const IndexSampler rows = IndexSampler::create(0, scratch);
    const IndexSampler columns = IndexSampler::create(1, scratch + n);
    SampleEntry* entries = (SampleEntry*)scratch + div_ceil(n + m, 2);
    const bool is_reliable = !is_out_of_range(measured);
    CostSample sample;
    CostStatistics bulk;
#pragma unroll 1
    for (int tier = 0; tier < 3; tier++) {
        const int count = tier == 0 ? 96 : tier == 1 ? 768 : MAX_SAMPLE_SIZE;
        const bool is_exhaustive = n * m <= count;
        sample = draw_sample(entries, count, rows, columns);
        bulk = sample.compute_statistics(sample.find_cutoff(min_of(n, m)));
        const double max_inflation = is_exhaustive || tier == 2 ? MAX_INFLATION : tier == 0 ? 1.25 : 1.5;
        if (is_reliable && measured.deviation <= max_inflation * bulk.deviation) {
            return measured;
        }
        if (is_exhaustive) {
            break;
        }
    }
    return bulk.deviation > estimate_noise(bulk) ? bulk
           : is_reliable                         ? measured
                                                 : sample.compute_statistics(infinity());
}

// The scale that a relative eps multiplies. `scratch` holds n + m + 1 doubles, and the largest sample padded to a power
// of two.
DEVICE_NOINLINE double compute_cost_scale(CostStatistics measured, double* scratch) {
    double scale = 0;
    if (get_team().rank == 0) {
        const CostStatistics bulk = remove_outliers(measured, scratch);
        const double noise = estimate_noise(bulk);
        scale = bulk.deviation > noise ? bulk.deviation : fabs(bulk.mean) > noise ? fabs(bulk.mean) : 1;
    }
    return get_team().reduce_max(scale);
}
