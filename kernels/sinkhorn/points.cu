// Kernels on point clouds outside a solve: packing, normalising, and single entries of a cost.
#include "sinkhorn/points.cuh"

struct PrepareArgs {
    TeamArgs team;
    PointCloudPair pair;
    i64 element_type, for_tensor_cores;
    ErrorFlags* error_flags;
};

// One team measures and packs a pair.
KERNEL(prepare_points, PrepareArgs, 4) {
    get_team().initialize(args.team);
    PointCloudPair& pair = get_shared_state<PointCloudPair>();
    copy_struct(pair, args.pair);
    measure_points(pair);
    for (const PointCloud& side : pair.sides) {
        auto pack_as = [&](auto zero) {
            return args.for_tensor_cores ? pack_points<decltype(zero), true>(side, pair.transform)
                                         : pack_points<decltype(zero), false>(side, pair.transform);
        };
        args.error_flags->check_finite(args.element_type == F32 ? pack_as(0.0f) : pack_as(0.0));
    }
}

struct NormaliseArgs {
    Matrix points;
    const double* grad_output;
    OutputBuffer out;
    i64 allows_zero, group_size;
    ErrorFlags* error_flags;
};

// `normalise_point`, with a thread group for each point.
KERNEL(normalise_points, NormaliseArgs, 8) {
    const ThreadGroup group(args.group_size);
    const i64 i = group.index;
    const i64 d = i < args.points.rows ? args.points.cols : 0;
    normalise_point(group, args.points, i, d, args.allows_zero, args.grad_output ? args.grad_output + i * d : nullptr,
                    [&](i64 k, double value) { args.error_flags->check_finite(args.out.store(i * d + k, value)); });
}

// `pair_count` entries of a cost: of the matrix `x` if `y.data` is null, and otherwise between rows of `x` and `y`.
// Here DOT_PRODUCT selects the cosine cost.
struct CostQuery {
    Matrix x, y;
    i64 pairwise_op, pair_count;
    const u32* index_pairs;
    double* out;
};

// Each warp computes one entry.
KERNEL(evaluate_costs, CostQuery, 4) {
    const ThreadGroup warp(32);
    if (warp.index >= args.pair_count) {
        return;
    }
    const i64 i = args.index_pairs[2 * warp.index];
    const i64 j = args.index_pairs[2 * warp.index + 1];
    if (!args.y.data) {
        if (warp.lane == 0) {
            args.out[warp.index] = args.x.at<double>(i, j);
        }
        return;
    }
    auto sum_scaled_differences = [&](double x_scale, double y_scale) {
        double sum = 0;
        for (i64 k = warp.lane; k < args.x.cols; k += 32) {
            const double difference = x_scale * args.x.at<double>(i, k) - y_scale * args.y.at<double>(j, k);
            sum += args.pairwise_op == L1 ? fabs(difference) : difference * difference;
        }
        return warp.reduce(sum, Sum());
    };
    auto compute_normaliser = [](double squared_norm) { return squared_norm > 0 ? sqrt(0.5 / squared_norm) : 0; };
    const bool is_cosine = args.pairwise_op == DOT_PRODUCT;
    const double x_scale = is_cosine ? compute_normaliser(sum_scaled_differences(1, 0)) : 1;
    const double y_scale = is_cosine ? compute_normaliser(sum_scaled_differences(0, 1)) : 1;
    const double sum = sum_scaled_differences(x_scale, y_scale);
    if (warp.lane == 0) {
        args.out[warp.index] = args.pairwise_op == L2 ? sqrt(sum) : sum;
    }
}
