// The device version of src/transport/sinkhorn/accuracy.rs, which explains it: error estimates for an iterate that
// meets the marginal tolerance.
#pragma once
#include "sinkhorn/solver/connectivity.cuh"
#include "sinkhorn/solver/controller.cuh"
#include "sinkhorn/solver/evaluator.cuh"

constexpr double VALUE_TOLERANCE = 8;
constexpr double GRADIENT_TOLERANCE = 40;
constexpr double MIN_COSINE_DISPLACEMENT = 1.0 / 128;

// The results that a solve must resolve. `divergence` is infinite unless `is_term`, and until it is known.
struct Accuracy {
    i64 transport_cost, is_term, is_perturbation;
    double divergence;
};

struct ErrorEstimate {
    double excess, min_divergence;
};

// 1 / lcm(n, m) for a balanced problem with uniform weights on n rows and m columns, and otherwise zero.
DEVICE double compute_mass_granularity(const Problem& problem, const MarginalTotals& totals) {
    const u32 n = problem.weights[problem.sides[0].input].equal_weight_count;
    const u32 m = problem.weights[problem.sides[1].input].equal_weight_count;
    if (!totals.is_balanced() || n == 0 || m == 0) {
        return 0;
    }
    u32 divisor = n;
    for (u32 remainder = m; remainder > 0;) {
        const u32 next = divisor % remainder;
        divisor = remainder;
        remainder = next;
    }
    return 1 / (double(n / divisor) * m);
}

DEVICE_NOINLINE ErrorEstimate estimate_errors(const Controller& controller, Accuracy accuracy, double* scratch) {
    const Team& team = get_team();
    const Evaluator& evaluator = get_evaluator();
    const Problem& problem = evaluator.problem;
    const ProblemSide& columns = problem.sides[1];
    const ControllerConfig& config = controller.config;
    const SemiDualStats& stats = controller.stats;
    const double* g = controller.current.g;
    const double* residual = controller.current.gradient;
    const double eps = config.final_eps;
    const double mean_cost = config.cost_statistics.mean;
    const double deviation =
        is_out_of_range(config.cost_statistics) ? 0x1.fffffffffffffp1023 : config.cost_statistics.deviation;
    const double mass = config.totals.compute_gauge(stats, eps).mass;
    const double damping = compute_damping(columns.rho, eps);
    auto compute_averaged_step = [&](i64 j) { return (evaluator.softmins[j] / damping - g[j]) / 2; };
    double chi_squared = 0;
    double first_order = 0;
    double mean_step = 0;
    team.for_each_index(columns.len(), [&](i64 j) {
        const double t = compute_target(columns, j, g[j], stats.column_value);
        if (t > 0) {
            chi_squared += residual[j] * residual[j] / fmax(t, t - residual[j]);
            first_order += residual[j] * (g[j] - stats.column_value);
            mean_step += config.is_symmetric ? compute_averaged_step(j) * t : 0;
        }
    });
    team.reduce(3, chi_squared, first_order, mean_step);
    const double error = clamp(stats.error + stats.truncation + stats.rounding, 0x1p-1022, 0.3);
    const double entropic = -error * log(error) * eps / 2;
    const double cost_scale = fabs(evaluator.results.transport_cost);
    const double divergence = accuracy.divergence / mass;

    double bottleneck = 0;
    double diffusive = chi_squared * eps;
    if (config.is_symmetric) {
        double gap = 0;
        team.for_each_index(columns.len(),
                            [&](i64 j) { gap += fabs((compute_averaged_step(j) - mean_step) * residual[j]); });
        diffusive = fmax(diffusive, team.reduce_sum(gap));
    } else {
        bottleneck = fmin(sqrt(chi_squared) * deviation, chi_squared > 0 ? columns.rho * chi_squared : 0);
        const bool is_metric = COST_KERNEL != COST_MATRIX && !problem.is_centred();
        const double resistance = is_metric ? deviation * fmax(deviation / cost_scale, 1.0) : deviation;
        const bool is_granular = error < compute_mass_granularity(problem, config.totals);
        if (is_granular) {
            bottleneck = fmin(bottleneck, entropic);
        }
        diffusive = fmin(chi_squared * (resistance + eps) / 2, fmax(bottleneck, diffusive));
        if (is_granular && accuracy.is_perturbation && !is_metric) {
            bottleneck = fmin(bottleneck, 4 * error * sqrt(divergence * fmax(deviation, eps)));
        }
    }

    const double value_tolerance = VALUE_TOLERANCE * config.tol;
    const double gradient_tolerance = GRADIENT_TOLERANCE * config.tol;
    const double cost_error = fabs(first_order) + entropic + diffusive;
    const double value_error = diffusive + eps * (stats.truncation / 2 + stats.rounding / 8);
    const double cost_budget = accuracy.transport_cost ? value_tolerance * cost_scale : infinity();
    const double value_budget =
        value_tolerance * (accuracy.is_term && isinf(accuracy.divergence) ? cost_scale / 64 : divergence);
    if (has_grid_embedding() && bottleneck > fmax(fmin(cost_budget - cost_error, value_budget - value_error), 0.0)) {
        GridColumn* grid = (GridColumn*)scratch;
        team.for_each_index(columns.len(), [&](i64 j) {
            grid[j].target = compute_target(columns, j, g[j], stats.column_value);
            grid[j].residual = residual[j];
        });
        bottleneck =
            fmin(bottleneck, estimate_bottleneck_cost(grid, fmax(fmin(cost_budget, value_budget) / (8 * error), eps)));
    }

    const double min_scale = diffusive / (gradient_tolerance * gradient_tolerance);
    double excess = fmax((value_error + bottleneck) / (value_tolerance * divergence), sqrt(min_scale / divergence));
    if (accuracy.transport_cost) {
        excess = fmax(excess, (cost_error + bottleneck) / cost_budget);
    }
    if (accuracy.transport_cost && COST_KERNEL != COST_MATRIX) {
        excess =
            fmax(excess, sqrt(min_scale / ((problem.descriptor.is_cosine ? MIN_COSINE_DISPLACEMENT : 1) * cost_scale)));
        if (cost_scale > mean_cost / 8 && deviation > mean_cost) {
            excess = fmax(excess, error * (deviation / mean_cost) * (deviation / mean_cost) / (2 * gradient_tolerance));
        }
    }
    return {excess, mass * fmax((value_error + bottleneck) / value_tolerance, min_scale)};
}
