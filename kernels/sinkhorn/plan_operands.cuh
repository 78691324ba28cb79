// The inputs of a plan pass: the column biases, and the packed operands of the product. The whole team calls each
// function, and a barrier must follow.
#pragma once
#include "sinkhorn/plan_pass.cuh"

// bias[j] = log2 b[j] + (g[j] - offsets[j] - gauge) log2(e) / eps, with normalised weights b. The gauge is the mean of
// g - offsets, so the bias has no larger a rounding error in T than the tiles have.
DEVICE_NOINLINE void write_column_bias(const double* g, double eps) {
    const Team& team = get_team();
    LoadedTerm& term = get_plan_state().term;
    Problem& problem = term.problem;
    const ProblemSide& columns = problem.sides[1];
    double gauge = 0;
    team.for_each_index(columns.len(), [&](i64 j) {
        gauge += columns.weights[j] > 0 ? columns.weights[j] * (g[j] - columns.get_offset(j)) : 0;
    });
    gauge = team.reduce_sum(gauge);
    team.for_each_index(pad_to_tile(columns.len()), [&](i64 j) {
        const bool has_mass = j < columns.len() && columns.weights[j] > 0;
        columns.bias[j] =
            has_mass ? columns.log2_weights[j] + (g[j] - columns.get_offset(j) - gauge) * (LOG2_E / eps) : -infinity();
    });
    run_serially([&] {
        term.eps = eps;
        term.gauge = gauge;
        problem.softmax_scale_log2 = -problem.cost_scale * (LOG2_E / eps);
    });
}

// packed[k][i] = (source[i][k] - origin[k]) / scale, for ScalarProduct. A null `origin` is zero.
DEVICE_NOINLINE void pack_scalar_operand(T* packed, const Matrix& source, const double* origin, double scale) {
    const i64 padded_len = pad_to_tile(source.rows);
    const double inverse_scale = 1 / scale;
    get_team().for_each_index(padded_len, [&](i64 i) {
#pragma unroll 4
        for (i64 k = 0; k < source.cols; k++) {
            const double value = i < source.rows ? source.at<double>(i, k) - (origin ? origin[k] : 0) : 0;
            packed[k * padded_len + i] = value * inverse_scale;
        }
    });
}

// The fragments that a thread converts at once, so that their loads overlap.
constexpr int FRAGMENT_BATCH = 4;

// The power of two that column k of a MEAN's values is divided by on the tensor cores.
DEVICE double get_column_scale(i64 k) {
    const PlanJob& job = get_plan_state().job;
    return IS_F32 && job.kind == MEAN ? compute_scale(__longlong_as_double(job.buffers.column_maxima[k])) : 1;
}

// In SPLIT_F16, a scaled value of at least this magnitude has a relative error of at most 2^-20.
constexpr double MIN_F16_MAGNITUDE = 0x1p-16;
// In f32, moves the largest value from 2^14 to 2^93, where a sum of 2^31 terms still cannot overflow.
constexpr double FULL_RANGE_SCALE = IS_F32 ? 0x1p79 : 1;

enum PackingStage { FIND_MAXIMA, PACK_F16, PACK_FULL_RANGE };

// Packs (source[j][k] - origin[k]) / (scale * get_column_scale(k)), for TensorCoreProduct. FIND_MAXIMA instead raises
// `column_maxima`: the bits of non-negative doubles are ordered as their values are.
//
// Returns whether this thread has a value below MIN_F16_MAGNITUDE. A zero counts in a MEAN, unless its whole column is
// zero: a row whose large probabilities all meet zeros depends on those that underflow in f16.
DEVICE_NOINLINE bool run_packing_stage(const Matrix& shared_source, const double* origin, double scale,
                                       PackingStage stage) {
    const bool is_mean = get_plan_state().job.kind == MEAN;
    bool has_small_value = false;
    const PlanBuffers& buffers = get_plan_state().job.buffers;
    const Matrix source = shared_source;
    const i64 batches_per_group = pad_to_tile(source.rows) / (16 * FRAGMENT_BATCH);
    const double* weights = get_problem().sides[1].weights;
    const int lane = threadIdx.x % 32;
    get_team().for_each_index(32 * batches_per_group * div_ceil(source.cols, GROUP_WIDTH), [&](i64 index) {
        const i64 group = index / 32 / batches_per_group;
        const i64 first_j = (index / 32 - group * batches_per_group) * 16 * FRAGMENT_BATCH + lane % 4 * 4;
        // A group's padding repeats the last column. Its sums are never read.
        const i64 k = min_of(group * GROUP_WIDTH + lane / 4, source.cols - 1);
        const double shift = origin ? origin[k] : 0;
        // Padding, and a point without weight, is zero.
        double values[4 * FRAGMENT_BATCH];
        auto get_j = [&](int e) { return first_j + e / 4 * 16 + e % 4; };
        with_typed_loads(source, [&](auto load) {
#pragma unroll
            for (int e = 0; e < 4 * FRAGMENT_BATCH; e++) {
                values[e] = load(min_of(get_j(e), source.rows - 1), k);
            }
        });
        bool has_zero = false;
#pragma unroll
        for (int e = 0; e < 4 * FRAGMENT_BATCH; e++) {
            const double weight = global_ref<double>(weights + min_of(get_j(e), source.rows - 1));
            const bool has_mass = (get_j(e) < source.rows) & (weight > 0);
            has_zero |= has_mass & (values[e] == 0);
            values[e] = has_mass ? values[e] - shift : 0;
        }
        if (IS_F32 && stage == FIND_MAXIMA) {
            double magnitude = 0;
#pragma unroll
            for (int e = 0; e < 4 * FRAGMENT_BATCH; e++) {
                magnitude = fmax(magnitude, fabs(values[e]));
            }
            atomicMax(buffers.column_maxima + k, (u64)__double_as_longlong(magnitude));
            return;
        }
        has_small_value |= HAS_F16_PRODUCT && is_mean && has_zero && buffers.column_maxima[k] != 0;
        const double inverse_scale = 1 / (scale * get_column_scale(k));
#pragma unroll
        for (int step = 0; step < FRAGMENT_BATCH; step++) {
            Vec4<T> scaled;
#pragma unroll
            for (int e = 0; e < 4; e++) {
                const double value = values[4 * step + e] * inverse_scale;
                has_small_value |= (value != 0) & (fabs(value) < MIN_F16_MAGNITUDE);
                scaled.at[e] = value;
            }
            auto store = [&](auto fragment) {
                typedef decltype(fragment) Fragment;
                fragment.encode(scaled);
                const i64 offset = (index / 32 * FRAGMENT_BATCH + step) * 32 + lane;
                global_ref<Fragment>((Fragment*)buffers.packed + offset) = fragment;
            };
            if (HAS_F16_PRODUCT && stage == PACK_F16) {
                store(ValueFragment<POINT_FORMAT>());
            } else {
                store(ValueFragment<FULL_RANGE_FORMAT>());
            }
        }
    });
    return has_small_value;
}

// The pass whose means, times its scale and get_column_scale(k), are those of source - origin. It uses f16 only if
// that resolves every value.
DEVICE PlanPass pack_tensor_core_operand(const Matrix& source, const double* origin, double scale) {
    PlanPass pass = {nullptr, get_plan_state().job.buffers.packed, 0, source.cols, VALUE};
    pass.is_f16 = HAS_F16_PRODUCT && !get_team().reduce_any(run_packing_stage(source, origin, scale, PACK_F16));
    pass.scale = scale / (pass.is_f16 ? PROBABILITY_SCALE<SPLIT_F16> : FULL_RANGE_SCALE);
    if (!pass.is_f16) {
        run_packing_stage(source, origin, pass.scale, PACK_FULL_RANGE);
    }
    return pass;
}

// Packs a MEAN's values. On the tensor cores in f32, each column has its own scale.
DEVICE PlanPass pack_values() {
    const Team& team = get_team();
    const PlanJob& job = get_plan_state().job;
    if (!job.uses_tensor_cores) {
        pack_scalar_operand(job.buffers.packed, job.values, nullptr, 1);
        return {nullptr, job.buffers.packed, 1, job.values.cols, VALUE};
    }
    if (IS_F32) {
        team.for_each_index(job.values.cols, [&](i64 k) { job.buffers.column_maxima[k] = 0; });
        team.synchronize();
        run_packing_stage(job.values, nullptr, 1, FIND_MAXIMA);
        team.synchronize();
    }
    return pack_tensor_core_operand(job.values, nullptr, 1);
}

// The pass whose row means, times `scale`, are the gradient of the cost in the rows. On the tensor cores,
// 2 (x - the columns' centre) must be added.
DEVICE PlanPass pack_gradient_operands() {
    const Problem& problem = get_problem();
    const PlanJob& job = get_plan_state().job;
    const PointCloud& x = problem.descriptor.clouds.sides[problem.sides[0].input];
    const PointCloud& y = problem.descriptor.clouds.sides[problem.sides[1].input];
    const i64 d = problem.get_dimension();
    T* packed = job.buffers.packed;
    if (COST_KERNEL == TENSOR_CORE) {
        PlanPass pass = pack_tensor_core_operand(y.points, y.centre, y.extent->scale);
        pass.scale *= -2;
        return pass;
    }
    if (!problem.is_centred()) {
        return {(const T*)x.packed, (const T*)y.packed, 1, d, problem.pairwise_op == L1 ? SIGN : DIRECTION};
    }
    // The tiles' points each have their own centre. The caller's are exact in T, unless they have been normalised.
    const double* origin = problem.descriptor.is_cosine ? y.centre : nullptr;
    const double scale = compute_scale(fmax(x.extent->max_input, y.extent->max_input));
    T* packed_x = packed + d * pad_to_tile(y.points.rows);
    pack_scalar_operand(packed, y.points, origin, scale);
    pack_scalar_operand(packed_x, x.points, origin, scale);
    return {packed_x, packed, 2 * scale, d, DIFFERENCE};
}

// Packs the operands of the job's product for the selected term, and sets `PlanState::pass`.
DEVICE_NOINLINE void prepare_pass() {
    PlanState& state = get_plan_state();
    const PlanJob& job = state.job;
    const ProblemSide* sides = get_problem().sides;
    run_serially([&] {
        Problem& problem = get_problem();
        const bool is_truncated = problem.descriptor.is_ordered && problem.get_dimension() <= MAX_TRUNCATION_DIMENSION;
        problem.truncation_tolerance = is_truncated ? fast_exp2((IS_F32 ? -23 : -52) - job.range_bits) : 0;
    });
    PlanPass pass = {};
    if (job.kind == MEAN) {
        pass = pack_values();
    } else if (COST_KERNEL != COST_MATRIX && (job.kind == GRADIENT || job.kind == LOSS_GRADIENTS)) {
        pass = pack_gradient_operands();
    }
    pass.num_splits = job.num_splits[2 * sides[0].input + sides[1].input];
    run_serially([&] { state.pass = pass; });
}
