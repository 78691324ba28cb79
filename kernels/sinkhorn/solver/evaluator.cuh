// A team executes commands on a loaded problem. src/backend/sinkhorn/semi_dual.rs defines S, p, c and t.
//
// An evaluation of the semi-dual (Cuturi and Peyré, 2016) is a row pass and a column pass, between O(n + m) stages in
// f64. Whole rows do not fit on chip, so the column sums take their own pass. That is in the log domain too, so a
// column sum far below its target keeps its relative accuracy.
#pragma once
#include "sinkhorn/pass.cuh"
#include "sinkhorn/solver/commands.cuh"

// As in src/backend/sinkhorn/semi_dual.rs.
constexpr double MIN_ROW_MAX_PROBABILITY = 0.25;
// A variance below this fraction of the squared mean has lost digits, and is recomputed about the mean.
constexpr double MIN_RELATIVE_VARIANCE = 0.05;
constexpr double MACHINE_EPSILON = IS_F32 ? 0x1p-23 : 0x1p-52;

// One side's term of the objective, and the magnitudes of its part of the scores, for the rounding estimate.
struct SideSummary {
    double value, mean_magnitude, max_magnitude;
};

// The first member of the solver's shared state.
struct Evaluator {
    Problem problem;
    CommandList list;
    CommandResults results;
    // S, and the row weights for `SemiDualRequest::unscaled_rows`.
    double *softmins, *unscaled_weights;
    // Of the last evaluation: the weighted mean of g - offsets, and the log2 of the factor that gives its plan mass 1.
    double gauge, log2_normalizer;
    i64 needs_curvature;
    SideSummary summaries[2];
};

DEVICE Evaluator& get_evaluator() { return get_shared_state<Evaluator>(); }

// softmin(values; weights, temperature), in two reductions: of the range, and then of `sum`.
struct Softmin {
    double temperature;
    double mean = 0;
    double negated_min = -infinity();
    double max = -infinity();
    double sum = 0;

    DEVICE bool is_mean() const { return isinf(temperature); }

    DEVICE void add_to_range(double weight, double value) {
        if (weight > 0) {
            mean += weight * value;
            negated_min = fmax(negated_min, -value);
            max = fmax(max, value);
        }
    }

    // If max - min < temperature, the sum of exponentials is close to 1, and its logarithm would cancel.
    DEVICE bool needs_expm1() const { return negated_min + max < temperature; }

    DEVICE void add_to_sum(double weight, double value) {
        if (weight > 0 && !is_mean()) {
            const double z = (-negated_min - value) / temperature;
            sum += weight * (needs_expm1() ? expm1(z) : exp(z));
        }
    }

    DEVICE double get_value() const {
        return is_mean() ? mean : -negated_min - temperature * (needs_expm1() ? log1p(sum) : log(sum));
    }
};

// ln(t[j] / b[j]), for a column with weight.
DEVICE double compute_log_marginal_ratio(double g, double column_value, double rho) {
    return isinf(rho) ? 0 : (column_value - g) / rho;
}

DEVICE double compute_target(const ProblemSide& columns, i64 j, double g, double column_value) {
    const double weight = columns.weights[j];
    return weight > 0 && !isinf(columns.rho) ? weight * exp((column_value - g) / columns.rho) : weight;
}

DEVICE bool is_column_active(double t, double c, double negligible_mass) {
    return t > negligible_mass || c > fmax(t, 1e-9 * negligible_mass);
}

// bias[j] = log2 b[j] + (g[j] - offsets[j] - gauge) log2(e) / eps. The gauge is the mean of g - offsets, so the bias
// has no larger a rounding error in T than the tiles have.
DEVICE_NOINLINE SideSummary write_column_bias() {
    const Team& team = get_team();
    Evaluator& evaluator = get_evaluator();
    const ProblemSide columns = evaluator.problem.sides[1];
    const SemiDualRequest& request = evaluator.list.request;
    const double* g = request.potential;
    Softmin softmin = {columns.rho};
    double gauge = 0;
    team.for_each_index(columns.len(), [&](i64 j) {
        const double weight = columns.weights[j];
        gauge += weight > 0 ? weight * (g[j] - columns.get_offset(j)) : 0;
        softmin.add_to_range(weight, g[j]);
    });
    team.reduce(2, gauge, softmin.mean, softmin.negated_min, softmin.max);
    const double scale = LOG2_E / request.eps;
    if (threadIdx.x == 0) {
        evaluator.gauge = gauge;
        evaluator.problem.softmax_scale_log2 = -evaluator.problem.cost_scale * scale;
        // `SemiDualStats::truncation` is three times this, which is within the accuracy / 8 of a certified evaluation.
        evaluator.problem.truncation_tolerance = evaluator.problem.descriptor.is_ordered ? request.accuracy / 32 : 0;
    }
    SideSummary summary = {};
    team.for_each_index(pad_to_tile(columns.len()), [&](i64 j) {
        double bias = -infinity();
        if (j < columns.len() && columns.weights[j] > 0) {
            bias = columns.log2_weights[j] + (g[j] - columns.get_offset(j) - gauge) * scale;
            summary.mean_magnitude += columns.weights[j] * fabs(bias);
            summary.max_magnitude = fmax(summary.max_magnitude, fabs(bias));
            softmin.add_to_sum(columns.weights[j], g[j]);
        }
        columns.bias[j] = bias;
    });
    team.reduce(2, softmin.sum, summary.mean_magnitude, summary.max_magnitude);
    summary.value = softmin.get_value();
    return summary;
}

// Computes S from the row pass. Then bias[i] = log2 p[i] - log_sums[i], and with curvature terms[i] = 1 / p[i], capped
// at 2^100 to fit in f32. Under a KL penalty, p is relative to the minimum softmin here, and `log2_normalizer` scales
// it.
DEVICE_NOINLINE SideSummary write_row_bias(bool with_curvature) {
    const Team& team = get_team();
    Evaluator& evaluator = get_evaluator();
    const ProblemSide rows = evaluator.problem.sides[0];
    const double eps = evaluator.list.request.eps;
    const bool is_unscaled = evaluator.list.request.unscaled_rows;
    const double* weights = is_unscaled ? evaluator.unscaled_weights : rows.weights;
    double* softmins = evaluator.softmins;
    const double shift = evaluator.problem.base_cost - evaluator.gauge;
    Softmin softmin = {(is_unscaled ? 0 : rows.rho) + eps};
    SideSummary summary = {};
    auto write_bias = [&](i64 i, double row_softmin, double log2_sum) {
        const bool has_mass = weights[i] > 0 && row_softmin != infinity();
        const double log_ratio =
            softmin.is_mean() ? 0 : (-softmin.negated_min - row_softmin) * (LOG2_E / softmin.temperature);
        const double log_mass = has_mass ? (is_unscaled ? log2(weights[i]) : rows.log2_weights[i]) + log_ratio : 0;
        rows.bias[i] = has_mass ? log_mass - log2_sum : -infinity();
        if (with_curvature) {
            rows.terms[i] = fast_exp2(T(fmin(-log_mass, 100.0)));
        }
        // The rounding of a row's scores has no effect once the penalty has removed its mass.
        if (has_mass && log_ratio > -2 * MAX_LOG_MASS_RATIO) {
            summary.mean_magnitude += weights[i] * fabs(log2_sum);
            summary.max_magnitude = fmax(summary.max_magnitude, fabs(log2_sum));
        }
    };
    double mean_max_probability = 0;
    team.for_each_index(pad_to_tile(rows.len()), [&](i64 i) {
        if (i >= rows.len()) {
            rows.bias[i] = -infinity();
            rows.terms[i] = 0;
            return;
        }
        const MergedSoftmax softmax(rows, i);
        const double log2_sum = softmax.compute_log2_sum();
        const double row_softmin = shift + rows.get_offset(i) - log2_sum * (eps * LN_2);
        rows.log_sums[i] = log2_sum;
        softmins[i] = row_softmin;
        mean_max_probability += softmax.row_sum > 0 ? float(weights[i]) / float(softmax.row_sum) : 0;
        softmin.add_to_range(weights[i], row_softmin);
        if (softmin.is_mean()) {
            write_bias(i, row_softmin, log2_sum);
        }
    });
    if (!softmin.is_mean()) {
        team.reduce(0, softmin.negated_min, softmin.max);
        team.for_each_index(rows.len(), [&](i64 i) {
            write_bias(i, softmins[i], rows.log_sums[i]);
            softmin.add_to_sum(weights[i], softmins[i]);
        });
    }
    team.reduce(3, softmin.is_mean() ? softmin.mean : softmin.sum, mean_max_probability, summary.mean_magnitude,
                summary.max_magnitude);
    summary.value = softmin.get_value();
    if (threadIdx.x == 0) {
        evaluator.needs_curvature = mean_max_probability > MIN_ROW_MAX_PROBABILITY;
        evaluator.log2_normalizer =
            softmin.is_mean() ? 0 : (summary.value + softmin.negated_min) * (LOG2_E / softmin.temperature);
    }
    return summary;
}

// Writes the gradient t - c and the update from the column pass, and leaves log2 c - bias in `log_sums`. Returns the
// marginal error, or NaN if the sum of an active column is zero.
//
// src/backend/sinkhorn/semi_dual.rs explains the update: `compute_column_update`, `estimate_curvature` and
// `compute_low_mass_threshold`.
DEVICE_NOINLINE double write_gradient_and_update(double column_value, bool with_curvature) {
    const Team& team = get_team();
    Evaluator& evaluator = get_evaluator();
    const ProblemSide columns = evaluator.problem.sides[1];
    const SemiDualRequest request = evaluator.list.request;
    const double log2_normalizer = evaluator.log2_normalizer;
    const double eps_over_rho = isinf(columns.rho) ? 0 : request.eps / columns.rho;
    const double max_log_ratio = isinf(columns.rho) ? infinity() : MAX_LOG_MASS_RATIO * (1 + 1 / eps_over_rho);
    const double row_rho = evaluator.problem.sides[0].rho;
    const double damping = isinf(row_rho) ? 1 : 1 / (1 + request.eps / row_rho);
    double error = 0;
    double squared_target_sum = 0;
    double mean_log_ratio = 0;
    team.for_each_index(columns.len(), [&](i64 j) {
        const MergedSoftmax softmax(columns, j);
        const double g = request.potential[j];
        const double bias = columns.bias[j];
        const double log2_sum = softmax.compute_log2_sum() + log2_normalizer;
        const double t = compute_target(columns, j, g, column_value);
        const double c = exp2(bias + log2_sum);
        columns.log_sums[j] = log2_sum;
        request.gradient[j] = t - c;
        error += fabs(t - c);
        squared_target_sum += t * t;
        if (!request.preconditioner) {
            return;
        }
        // Until the next loop, the outputs hold the Hessian's relative diagonal, negative if inactive, and ln(t / c).
        const double log_ratio = min_of(LN_2 * (columns.log2_weights[j] - bias - log2_sum) +
                                            compute_log_marginal_ratio(g, column_value, columns.rho),
                                        max_log_ratio);
        const bool is_active = is_column_active(t, c, request.negligible_mass);
        const double diagonal =
            with_curvature
                ? fmax(1 - damping * exp2(bias + softmax.row_max) * softmax.square_sum / softmax.row_sum, 0.0)
                : 1;
        request.preconditioner[j] = is_active ? diagonal : -1;
        request.direct_update[j] = log_ratio;
        mean_log_ratio += is_active && t > 0 ? t * fabs(log_ratio) : 0;
        if (is_active && log_ratio == infinity()) {
            error = infinity() - infinity();
        }
    });
    team.reduce(3, error, squared_target_sum, mean_log_ratio);
    // A plain step adds ln(t / c) to the potential, with the rounding error of that column's scores. They may be far
    // larger than any that the biases show, as under a mask.
    if (IS_F32 && !request.curvature && threadIdx.x == 0) {
        evaluator.summaries[1].mean_magnitude += mean_log_ratio * LOG2_E;
    }
    const double low_mass_threshold = 0.9 * fmin(error, 1.0) * squared_target_sum;
    team.for_each_index(request.preconditioner ? columns.len() : 0, [&](i64 j) {
        const double t = compute_target(columns, j, request.potential[j], column_value);
        const double residual = request.gradient[j];
        const double diagonal = request.preconditioner[j];
        const double log_ratio = request.direct_update[j];
        const double fraction = t < low_mass_threshold ? t / low_mass_threshold : 1;
        const double curvature = diagonal < 1 ? fmin(diagonal + 0.5 * fabs(residual) / t + error, 1.0) : 1;
        const bool is_secant = fabs(log_ratio) > 1e-5;
        const double preconditioner = fraction * (is_secant ? log_ratio : 2) /
                                      ((is_secant ? residual : 2 * t - residual) * (curvature + eps_over_rho));
        request.preconditioner[j] = diagonal < 0 ? 0 : preconditioner;
        request.direct_update[j] = diagonal < 0 || fraction == 1 ? 0 : (1 - fraction) * log_ratio / (1 + eps_over_rho);
    });
    return error;
}

// The device version of `RoundingModel`.
DEVICE_NOINLINE double estimate_rounding(const Problem& problem, const SideSummary& rows, const SideSummary& columns,
                                         double eps) {
    const double root_dimension = sqrtf(problem.get_dimension());
    const double dot_product_magnitude =
        problem.is_centred() ? 2 * LOG2_E * problem.sides[0].radius * problem.sides[1].radius / (root_dimension * eps)
                             : 0;
    const double unit_error = MACHINE_EPSILON * LN_2 * ((problem.is_centred() ? 0.5 : 1.25) + 0.1 * root_dimension);
    const double max_error = unit_error * (rows.max_magnitude + columns.max_magnitude);
    const double mean_error = unit_error * (rows.mean_magnitude + columns.mean_magnitude + dot_product_magnitude);
    return 24 * MACHINE_EPSILON + fmax(mean_error, max_error > 0.5 ? max_error : 0);
}

DEVICE void evaluate_semi_dual() {
    Evaluator& evaluator = get_evaluator();
    const SemiDualRequest& request = evaluator.list.request;
    const bool with_curvature = request.curvature && request.preconditioner && evaluator.needs_curvature;
#pragma unroll 1
    for (int side_index = 0; side_index < 2; side_index++) {
        const SideSummary summary = side_index == 0 ? write_column_bias() : write_row_bias(with_curvature);
        if (threadIdx.x == 0) {
            evaluator.summaries[1 - side_index] = summary;
        }
        if (side_index == 1 && with_curvature) {
            run_pass<true>(1);
        } else {
            run_pass<false>(side_index);
        }
    }
    const SideSummary& rows = evaluator.summaries[0];
    const SideSummary& columns = evaluator.summaries[1];
    const double error = write_gradient_and_update(columns.value, with_curvature);
    if (threadIdx.x == 0) {
        // Truncation lowers the row sums, which raises the column sums by as much, and the column pass truncates again.
        evaluator.results.stats = {rows.value,
                                   columns.value,
                                   error,
                                   3 * evaluator.problem.truncation_tolerance,
                                   estimate_rounding(evaluator.problem, rows, columns, request.eps),
                                   !IS_F32};
    }
}

// The variance of x . y between centred points of a low dimension: the sum of the products of their second moments. It
// takes linear time, where a pass could not be truncated.
DEVICE_NOINLINE double compute_dot_product_variance() {
    const Problem& problem = get_problem();
    double variance = 0;
    for (int k = 0; k < problem.get_dimension(); k++) {
        for (int l = 0; l <= k; l++) {
            auto sum_products = [&](const ProblemSide& side) {
                const T* packed = (const T*)side.source.data;
                const i64 stride = pad_to_tile(side.len());
                double sum = 0;
                get_team().for_each_index(side.len(), [&](i64 i) {
                    sum += side.weights[i] > 0 ? side.weights[i] * packed[k * stride + i] * packed[l * stride + i] : 0;
                });
                return sum;
            };
            double row_moment = sum_products(problem.sides[0]);
            double column_moment = sum_products(problem.sides[1]);
            get_team().reduce(2, row_moment, column_moment);
            variance += (l == k ? 1 : 2) * row_moment * column_moment;
        }
    }
    return fmax(variance, 0.0);
}

// The cost's statistics under the weights, or else <P, C> for the last evaluation, whose biases define its plan.
DEVICE void reduce_cost(bool is_statistics) {
    Evaluator& evaluator = get_evaluator();
    Problem& problem = evaluator.problem;
    // Tiles of centred points are uncorrelated with the offsets, so the statistics leave those out and add the
    // variances.
    MomentParams params = {1, 0, 0, true};
    if (is_statistics) {
        run_serially([&] { problem.softmax_scale_log2 = problem.truncation_tolerance = 0; });
    } else {
        params = {problem.cost_scale * problem.term_scale, 0, evaluator.log2_normalizer, false};
    }
#pragma unroll 1
    for (const ProblemSide& side : problem.sides) {
        get_team().for_each_index(pad_to_tile(side.len()), [&](i64 i) {
            if (is_statistics) {
                side.bias[i] = i < side.len() ? side.log2_weights[i] : -infinity();
            }
            side.terms[i] = i < side.len() && !is_statistics ? side.get_offset(i) * problem.term_scale : 0;
        });
    }
    Moments moments;
#pragma unroll 1
    for (bool may_repeat = is_statistics && !problem.is_centred();; may_repeat = false) {
        const bool has_closed_form =
            COST_KERNEL == SIMT && is_statistics && problem.descriptor.is_ordered && problem.is_centred();
        moments = has_closed_form ? Moments{1, 0, compute_dot_product_variance()} : compute_moments(params);
        if (!(may_repeat && moments.get_variance() < MIN_RELATIVE_VARIANCE * moments.get_mean() * moments.get_mean())) {
            break;
        }
        // The shift is rounded, so that the pass subtracts exactly the value that is added back below.
        params.shift = T(moments.get_mean());
    }
    if (threadIdx.x == 0 && is_statistics) {
        const double interaction = fabs(problem.cost_scale) * sqrt(moments.get_variance());
        evaluator.results.cost_statistics = {
            problem.base_cost + problem.offset_mean + problem.cost_scale * (params.shift + moments.get_mean()),
            hypot(sqrt(problem.offset_variance), interaction), interaction};
    } else if (threadIdx.x == 0) {
        evaluator.results.transport_cost = problem.base_cost + moments.get_mean() / problem.term_scale;
    }
}

// The potential of the map y -> alpha y between centred points, where alpha is the ratio of their radii. The image's
// norm is clamped, so that an outlier is not mapped beyond the row points.
DEVICE_NOINLINE void initialize_potential(double* g) {
    const Problem& problem = get_problem();
    const ProblemSide& columns = problem.sides[1];
    const double alpha = columns.radius > 0 ? problem.sides[0].radius / columns.radius : 0;
    get_team().for_each_index(problem.is_centred() ? columns.len() : 0, [&](i64 j) {
        const double norm = sqrt(columns.squared_norms[j]);
        const double excess = alpha > 0 ? fmax(norm - problem.max_row_norm / alpha, 0.0) : 0;
        g[j] = columns.offsets[j] - alpha * (norm - excess) * (norm + excess);
    });
}

// Runs the elementwise commands from `first` on, with one reduction for all of their scalars. Returns the index of the
// first other command.
DEVICE_NOINLINE int execute_vector_commands(int first) {
    const Team& team = get_team();
    Evaluator& evaluator = get_evaluator();
    const int len = evaluator.problem.sides[1].len();
    const int first_j = team.get_thread_index();
    const int stride = team.count_threads();
    const int end = evaluator.list.len;
    u32 scalar_mask = 0;
    u32 max_mask = 0;
    int scalar_count = 0;
    int index = first;
    for (; index < end && evaluator.list.commands[index].opcode <= MAX_ABS; index++) {
        const Command command = evaluator.list.commands[index];
        const int opcode = command.opcode;
        double partial = 0;
        // Two elements at a time, so that their loads overlap.
        for (int j = first_j; j < len; j += 2 * stride) {
            const int indices[2] = {j, j + stride < len ? j + stride : j};
            double x[2];
            double y[2];
#pragma unroll
            for (int e = 0; e < 2; e++) {
                x[e] = opcode == ADD_SCALAR || opcode == MAX_ABS ? 1 : global_ref<double>(command.x + indices[e]);
                y[e] = opcode == AXPBY && command.beta == 0 ? 0 : global_ref<double>(command.y + indices[e]);
            }
#pragma unroll
            for (int e = 0; e < 2; e++) {
                if (opcode == DOT) {
                    partial += e == 0 || indices[1] != j ? x[e] * y[e] : 0;
                } else if (opcode == MAX_ABS) {
                    partial = fmax(partial, fabs(y[e]));
                } else {
                    global_ref<double>(command.y + indices[e]) =
                        opcode == MULTIPLY ? x[e] * y[e]
                                           : (opcode == AXPBY ? command.beta : 1) * y[e] + command.alpha * x[e];
                }
            }
        }
        if (opcode >= DOT) {
            Team::get_slot(command.scalar_index) = partial;
            scalar_mask |= 1u << command.scalar_index;
            max_mask |= u32(opcode == MAX_ABS) << command.scalar_index;
            scalar_count = scalar_count > command.scalar_index ? scalar_count : command.scalar_index + 1;
        }
    }
    if (scalar_mask) {
        reduce_slots(scalar_count, max_mask, TEAM_SCOPE);
        if (threadIdx.x < scalar_count && (scalar_mask >> threadIdx.x & 1)) {
            evaluator.results.scalars[threadIdx.x] = team.results[threadIdx.x];
        }
    }
    return index;
}

// Executes `list`. A barrier must precede any read of `results`.
DEVICE void execute_commands() {
    const CommandList& list = get_evaluator().list;
    for (int index = execute_vector_commands(0); index < list.len; index = execute_vector_commands(index + 1)) {
        const i64 opcode = list.commands[index].opcode;
        if (opcode == EVALUATE_SEMI_DUAL) {
            evaluate_semi_dual();
        } else if (opcode == INITIALIZE_POTENTIAL) {
            initialize_potential(list.commands[index].y);
        } else if (opcode == STORE_TILES) {
            store_tiles();
        } else {
            reduce_cost(opcode == COMPUTE_COST_STATISTICS);
        }
    }
}
