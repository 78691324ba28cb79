// A team validates and loads `get_problem()`, whose descriptor has been copied to shared memory:
//
//     if (load_weights() && load_points()) { select_term(0, 1); ... }
//
// Each function must be called by the whole team, and ends with a barrier.
#pragma once
#include "sinkhorn/problem.cuh"

// As in src/transport/problem.rs.
constexpr double TOTALS_TOLERANCE = 1e-4;

// The device version of `WeightTotal::equalize`: the common total of half-precision weights, or zero to keep both.
DEVICE double find_common_total(const double (&sums)[2], const double (&max_errors)[2]) {
    if (sums[0] == sums[1] || fabs(sums[0] - sums[1]) > max_errors[0] + max_errors[1]) {
        return 0;
    }
    if (fabs(sums[0] - 1) <= max_errors[0] && fabs(sums[1] - 1) <= max_errors[1]) {
        return 1;
    }
    return (sums[0] * max_errors[1] + sums[1] * max_errors[0]) / (max_errors[0] + max_errors[1]);
}

// Normalises both inputs' weights. Returns whether they and their totals are valid.
DEVICE_NOINLINE bool load_weights() {
    const Team& team = get_team();
    Problem& problem = get_problem();
    double sums[2];
    double max_errors[2];
    bool is_valid = true;
#pragma unroll
    for (int index = 0; index < 2; index++) {
        const ProblemInput& input = problem.descriptor.inputs[index];
        const i64 len = input.operand.rows;
        const i64 element_type = input.weights.element_type;
        auto load = [&](i64 i) { return input.weights.data ? input.weights.at<double>(i, 0) : 1.0; };
        double sum = len;
        double magnitude = 0;
        double support = len;
        double max_weight = 1;
        double negated_min = -1;
        double negated_pivot = 0;
        if (input.weights.data) {
            sum = support = max_weight = 0;
            negated_min = negated_pivot = -infinity();
            team.for_each_index(len, [&](i64 i) {
                const double weight = load(i);
                sum += weight >= 0 ? weight : infinity();
                magnitude += fmax(weight, element_type == F16 ? 0x1p-14 : 0x1p-126);
                support += weight > 0;
                max_weight = fmax(max_weight, weight);
                negated_min = fmax(negated_min, weight > 0 ? -weight : -infinity());
            });
            team.reduce(3, sum, magnitude, support, max_weight, negated_min);
        }
        team.for_each_index(len, [&](i64 i) {
            const double weight = load(i);
            input.normalised_weights[i] = weight / sum;
            input.log2_weights[i] = log2(weight / sum);
            negated_pivot = fmax(negated_pivot, weight == max_weight ? -i : -infinity());
        });
        team.reduce(0, negated_pivot);
        sums[index] = input.host_total > 0 ? input.host_total : input.weights.data ? sum : 1;
        const double epsilon = element_type == F16 ? 0x1p-10 : element_type == BF16 ? 0x1p-7 : 0;
        max_errors[index] = epsilon / 2 * (sum + magnitude);
        is_valid &= sum >= 1e-100 && sum <= 1e100;
        run_serially([&] {
            problem.descriptor.clouds.sides[index].pivot = is_valid ? -negated_pivot : 0;
            problem.weights[index].equal_weight_count = max_weight == -negated_min ? support : 0;
        });
    }
    const bool is_balanced = isinf(problem.descriptor.inputs[0].rho) && isinf(problem.descriptor.inputs[1].rho);
    const double common_total = is_balanced ? find_common_total(sums, max_errors) : 0;
#pragma unroll
    for (int index = 0; index < 2; index++) {
        sums[index] = common_total > 0 && max_errors[index] > 0 ? common_total : sums[index];
    }
    run_serially([&] {
        problem.weights[0].total = sums[0];
        problem.weights[1].total = sums[1];
    });
    return is_valid && !(is_balanced && fabs(sums[0] - sums[1]) > TOTALS_TOLERANCE * sums[0]);
}

// Centres and packs both point clouds in the type T. Returns whether their coordinates are valid.
DEVICE_NOINLINE bool load_points(bool allows_zero_vectors = false) {
    if constexpr (COST_KERNEL == COST_MATRIX) {
        return true;
    } else {
        const Team& team = get_team();
        const ProblemDescriptor& descriptor = get_problem().descriptor;
        const PointCloudPair& clouds = descriptor.clouds;
#pragma unroll 1
        for (int index = 0; descriptor.is_cosine && index < 2; index++) {
            const Matrix points = descriptor.inputs[index].operand;
            const PointCloud& cloud = clouds.sides[index];
            for_each_point(points, [&](const ThreadGroup& group, i64 i, i64 d) {
                double* out = (double*)cloud.points.data + i * d;
                normalise_point(group, points, i, d, allows_zero_vectors || d == 0 || cloud.weights[i] == 0, nullptr,
                                [&](i64 k, double value) { out[k] = value; });
            });
            team.synchronize();
        }
        measure_points(clouds);
        if (fmax(clouds.sides[0].extent->max_input, clouds.sides[1].extent->max_input) > MAX_COORDINATE) {
            return false;
        }
        pack_points<T, COST_KERNEL == TENSOR_CORE>(clouds.sides[0], clouds.transform);
        pack_points<T, COST_KERNEL == TENSOR_CORE>(clouds.sides[1], clouds.transform);
        team.synchronize();
        return true;
    }
}

// The scales and moments of the selected term's point clouds.
DEVICE void describe_points() {
    const Team& team = get_team();
    Problem& problem = get_problem();
    const PointCloud* clouds = problem.descriptor.clouds.sides;
    // The moments of the offsets are taken about the pivot's, so that they do not cancel.
    double pivot_offsets[2];
    double mean_squares[2] = {};
    double first_moments[2] = {};
    double second_moments[2] = {};
    double max_square = 0;
#pragma unroll
    for (int index = 0; index < 2; index++) {
        const ProblemSide& side = problem.sides[index];
        pivot_offsets[index] = side.get_offset(clouds[side.input].pivot);
        team.for_each_index(side.len(), [&](i64 i) {
            const double difference = side.get_offset(i) - pivot_offsets[index];
            mean_squares[index] += side.weights[i] * side.squared_norms[i];
            first_moments[index] += side.weights[i] * difference;
            second_moments[index] += side.weights[i] * difference * difference;
            max_square = fmax(max_square, index == 0 ? side.squared_norms[i] : 0);
        });
    }
    team.reduce(6, mean_squares[0], mean_squares[1], first_moments[0], first_moments[1], second_moments[0],
                second_moments[1], max_square);
    run_serially([&] {
        ProblemSide& rows = problem.sides[0];
        ProblemSide& columns = problem.sides[1];
        const double row_scale = clouds[rows.input].extent->scale;
        const double column_scale = clouds[columns.input].extent->scale;
        const double squared_distance = rows.input == columns.input ? 0 : clouds[0].extent->squared_centre_distance;
        rows.radius = sqrt(mean_squares[0]);
        columns.radius = sqrt(mean_squares[1]);
        if (!problem.is_centred()) {
            // Squares of differences far below the largest coordinate would underflow.
            const double spread = rows.radius + columns.radius + sqrt(squared_distance);
            problem.fits_f32 = !(spread >= 0x1p-1022 && spread < row_scale * 1e-6);
            problem.cost_scale = row_scale;
            problem.term_scale = 1 / row_scale;
            return;
        }
        // The f16 split keeps the precision of f32 for packed coordinates down to about 1. They are below 2^15.
        const double unit_norm = sqrt((double)problem.get_dimension());
        const double max_coordinate = fmax(row_scale, column_scale) * 32768;
        problem.fits_f32 = (rows.radius == 0 || rows.radius >= row_scale * unit_norm) &&
                           (columns.radius == 0 || columns.radius >= column_scale * unit_norm);
        problem.base_cost = squared_distance;
        problem.cost_scale = -2 * row_scale * column_scale;
        problem.term_scale = 1 / (max_coordinate * (max_coordinate + sqrt(squared_distance)));
        problem.max_row_norm = sqrt(max_square);
        problem.offset_mean = pivot_offsets[0] + first_moments[0] + pivot_offsets[1] + first_moments[1];
        problem.offset_variance = fabs(second_moments[0] - first_moments[0] * first_moments[0]) +
                                  fabs(second_moments[1] - first_moments[1] * first_moments[1]);
    });
}

// Makes two inputs the rows and the columns. An input against itself has the penalties of inputs 0 and 1.
DEVICE_NOINLINE void select_term(int row_input, int column_input) {
    Problem& problem = get_problem();
    const ProblemDescriptor& descriptor = problem.descriptor;
    const bool is_self_term = row_input == column_input;
    // No block may still read the pass buffers of the previous term.
    get_team().synchronize();
    run_serially([&] {
        problem.pairwise_op = descriptor.pairwise_op;
        problem.base_cost = problem.max_row_norm = problem.offset_mean = problem.offset_variance = 0;
        problem.cost_scale = problem.term_scale = problem.fits_f32 = 1;
        for (int index = 0; index < 2; index++) {
            ProblemSide& side = problem.sides[index];
            side = {};
            (PassBuffers&)side = descriptor.buffers[index];
            side.input = index == 0 ? row_input : column_input;
            const ProblemInput& input = descriptor.inputs[side.input];
            const PointCloud& cloud = descriptor.clouds.sides[side.input];
            side.source = input.operand;
            side.weights = input.normalised_weights;
            side.log2_weights = input.log2_weights;
            side.num_splits = input.num_splits[index == 0 ? column_input : row_input];
            side.rho = descriptor.inputs[is_self_term ? index : side.input].rho;
            side.total = problem.weights[side.input].total;
            if (COST_KERNEL != COST_MATRIX) {
                side.source.data = cloud.packed;
                side.squared_norms = cloud.squared_norms;
                side.offsets = !problem.is_centred() ? nullptr : is_self_term ? cloud.squared_norms : cloud.offsets;
            }
        }
    });
    if constexpr (COST_KERNEL != COST_MATRIX) {
        describe_points();
    }
}
