// The conditional softmax of n rows over CSR lists of targets. It stores a few values for each edge, and is bound by
// its gathers of points, so it is not tiled.
#include "ops/conditional_softmax.cuh"

// A null `points[0].data` is an absent set, and a null `target_costs.data` means zero.
struct EdgeCosts {
    Matrix points[2];
    Matrix target_costs;
    i64 pairwise_op, group_size;
    double power;
    // For each edge, without the target cost.
    T* costs;

    DEVICE T load_cost(i64 edge, i64 j) const {
        return costs[edge] + (target_costs.data ? target_costs.at<T>(j, 0) : 0);
    }
};

// Point i of a side has the edges `order[starts[i]..starts[i + 1]]`, where a null `order` is the identity. Edge e leads
// to the other side's point `neighbours[e]`.
struct Adjacency {
    const u32 *starts, *order;
    u32* neighbours;
    // The threads that reduce one point's edges.
    i64 group_size;
};

struct ListArgs {
    SoftmaxParams params;
    EdgeCosts sets[3];
    i64 edge_count;
    Adjacency sides[2];
    // For GRADIENTS, each edge's mass weights[i] p, and that times the cost's derivative in the coordinate sum.
    T *masses, *derivatives;
    // In x, in y and in the target costs, which may be null.
    OutputBuffer gradients[3];
};

// Writes each edge's cost, with a thread group for each edge and blockIdx.y for the point set. The groups of
// PLAN_POINTS also write each edge's row.
KERNEL(compute_edge_costs, ListArgs, 8) {
    const EdgeCosts& set = args.sets[blockIdx.y];
    if (!set.points[0].data || (i64)blockIdx.x * BLOCK_THREADS >= args.edge_count * set.group_size) {
        return;
    }
    const ThreadGroup group(set.group_size);
    const i64 edge = min_of(group.index, args.edge_count - 1);
    // A binary search for the last row that starts at or before `edge`.
    u32 i = 0;
    for (u32 len = set.points[0].rows; len > 1; len -= len / 2) {
        i += args.sides[0].starts[i + len / 2] <= edge ? len / 2 : 0;
    }
    const T sum = group.reduce(sum_differences<T>(set.pairwise_op, set.points[0], i, set.points[1],
                                                  args.sides[0].neighbours[edge], group.lane, group.size),
                               Sum());
    if (group.index < args.edge_count && group.lane == 0) {
        // The comparisons of `RowSoftmax` would ignore NaN.
        args.params.error_flags->check_finite(sum == sum);
        set.costs[edge] = transform_sum(sum, set.power);
        if (blockIdx.y == PLAN_POINTS && args.sides[1].neighbours) {
            args.sides[1].neighbours[edge] = i;
        }
    }
}

// A thread group sums one row. A second pass over its edges writes the plan, or the masses and the derivatives.
KERNEL(compute_list_softmax, ListArgs, 4) {
    const SoftmaxParams& params = args.params;
    const Temperature temperature(params);
    const EdgeCosts& plan_set = args.sets[PLAN_POINTS];
    const EdgeCosts& current_set = args.sets[params.is_frozen ? CURRENT_POINTS : PLAN_POINTS];
    const ThreadGroup group(args.sides[0].group_size);
    const i64 i = group.index;
    const bool is_in_bounds = i < plan_set.points[0].rows;
    const i64 start = is_in_bounds ? args.sides[0].starts[i] : 0;
    const i64 end = is_in_bounds ? args.sides[0].starts[i + 1] : 0;
    int has_support = 0;
    // Calls `visit(edge, j, log_prior)` for each of this thread's edges.
    auto for_each_edge = [&](auto visit) {
#pragma unroll 1
        for (i64 edge = start + group.lane; edge < end; edge += group.size) {
            const i64 j = args.sides[0].neighbours[edge];
            T log_prior = -T(infinity());
            if (!params.within || i != j) {
                has_support = 1;
                const i64 kind = params.prior_kind;
                const i64 prior_row = kind == EDGES ? edge : kind == TARGETS ? j : i;
                log_prior = kind == UNIFORM ? 0
                            : kind == STUDENT_T
                                ? compute_log_student_t(args.sets[PRIOR_POINTS].costs[edge])
                                : load_log_prior(params.prior, prior_row, kind == PAIRS ? j : 0, params.error_flags);
            }
            visit(edge, j, log_prior);
        }
    };

    RowSoftmax row;
    for_each_edge([&](i64 edge, i64 j, T log_prior) {
        if (log_prior >= -HIGHEST) {
            T costs[1] = {plan_set.load_cost(edge, j)};
            T terms[1] = {log_prior};
            params.error_flags->check_finite(isfinite(costs[0]));
            row.add_entries<true>(costs, terms, 1, temperature);
            row.cost_sum += params.is_frozen ? terms[0] * current_set.load_cost(edge, j) : 0;
        }
    });
    row.merge_group(group, temperature);
    has_support = group.reduce(has_support, Sum());
    if (is_in_bounds && group.lane == 0) {
        row.finish_row(params, temperature, i, has_support);
    }
    if (!is_in_bounds || params.output_kind == VALUES) {
        return;
    }
    const RowNormaliser normaliser = row.compute_normaliser(params, i);
    for_each_edge([&](i64 edge, i64 j, T log_prior) {
        const bool has_prior = log_prior >= -HIGHEST;
        const T mass = has_prior ? normaliser.compute_mass(plan_set.load_cost(edge, j), log_prior, temperature) : 0;
        if (params.output_kind == PLAN) {
            params.error_flags->check_finite(params.out.store(edge, mass));
        } else {
            args.masses[edge] = mass;
            args.derivatives[edge] =
                has_prior ? mass * differentiate_transform(current_set.costs[edge], current_set.power) : 0;
        }
    });
}

// Writes `gradients[blockIdx.y]`. A thread group reduces one coordinate of one point over its edges, from explicit
// differences and with no atomics.
KERNEL(reduce_edge_gradients, ListArgs, 8) {
    const EdgeCosts& set = args.sets[args.params.is_frozen ? CURRENT_POINTS : PLAN_POINTS];
    const int side_index = blockIdx.y > 0;
    const bool is_mass = blockIdx.y == 2;
    const Adjacency& edges = args.sides[side_index];
    const Matrix& points = set.points[side_index];
    const ThreadGroup group(edges.group_size);
    const i64 dimension = is_mass ? 1 : points.cols;
    const i64 i = group.index / dimension;
    const i64 k = group.index - i * dimension;
    T sum = 0;
    if (i < points.rows) {
        const T coordinate = points.at<T>(i, k);
        for (i64 index = (i64)edges.starts[i] + group.lane; index < edges.starts[i + 1]; index += group.size) {
            const i64 edge = edges.order ? edges.order[index] : index;
            const T difference = coordinate - set.points[1 - side_index].at<T>(edges.neighbours[edge], k);
            sum += is_mass ? args.masses[edge]
                           : args.derivatives[edge] * (set.pairwise_op == L1 ? sign(difference) : 2 * difference);
        }
    }
    sum = group.reduce(sum, Sum());
    if (i < points.rows && group.lane == 0) {
        args.params.error_flags->check_finite(args.gradients[blockIdx.y].store(group.index, sum));
    }
}
