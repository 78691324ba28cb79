// The device version of `NormalisedProblem::build_solution` in src/transport/sinkhorn/normalised.rs: it restores the
// gauge, and writes a term's potentials.
#pragma once
#include "sinkhorn/solver/controller.cuh"
#include "sinkhorn/solver/evaluator.cuh"

// The potential that is optimal against a softmin, up to `limit`. Under an exact marginal, a point without weight may
// have every pair forbidden, and gets zero.
DEVICE double compute_potential(double softmin, double rho, double eps, double limit) {
    const double potential = softmin / compute_damping(rho, eps);
    return potential > limit ? limit : potential == infinity() ? 0 : potential;
}

// A point's part of its marginal's term of the dual objective, for unit mass.
DEVICE double compute_dual_term(double weight, double potential, double rho) {
    return !(weight > 0) ? 0 : isinf(rho) ? weight * potential : -rho * weight * expm1(-potential / rho);
}

// softmin(C[.][j] - f; a, eps) in f64 by one thread, for a column whose scores are beyond the range of T.
DEVICE_NOINLINE double compute_column_softmin(i64 j, const double* f, double eps) {
    const Problem& problem = get_problem();
    const ProblemSide& rows = problem.sides[0];
    double min_value = infinity();
    double sum = 0;
    for (i64 i = 0; i < rows.len(); i++) {
        const double value = problem.evaluate_cost(rows.input, i, problem.sides[1].input, j) - f[i];
        if (rows.weights[i] > 0 && value < infinity()) {
            const double factor = exp(-fabs(value - min_value) / eps);
            sum = value < min_value ? sum * factor + rows.weights[i] : sum + rows.weights[i] * factor;
            min_value = fmin(min_value, value);
        }
    }
    return min_value - eps * log(sum);
}

// `f` and `g` are the potentials of the rows and of the columns. The controller's current point was evaluated last.
DEVICE_NOINLINE TermSummary write_solution(const Controller& controller, double* f, double* g) {
    const Team& team = get_team();
    const Evaluator& evaluator = get_evaluator();
    const ProblemSide& rows = evaluator.problem.sides[0];
    const ProblemSide& columns = evaluator.problem.sides[1];
    const SemiDualStats& stats = controller.stats;
    const MarginalTotals& totals = controller.config.totals;
    const double eps = controller.config.final_eps;
    const double negligible_mass = controller.get_negligible_mass(controller.get_evaluation_accuracy());
    const Gauge gauge = totals.compute_gauge(stats, eps);
    const double row_shift = gauge.shift + eps * log(columns.total);
    const double row_limit =
        (stats.row_value - row_shift) / compute_damping(rows.rho, eps) + MAX_LOG_MASS_RATIO * rows.rho;
    const double column_limit = stats.column_value + gauge.shift + MAX_LOG_MASS_RATIO * columns.rho;
    double row_term = 0;
    double column_term = 0;
    // The rounding estimate omits a point whose potential is at its limit, but a plan reduction reads it.
    double needs_f64 = stats.is_f64;
    auto store_potential = [&](const ProblemSide& side, double& out, double weight, double potential, double limit) {
        out = potential;
        needs_f64 = isfinite(limit) && potential >= limit && weight > 0 ? 1 : needs_f64;
        return compute_dual_term(weight, potential, side.rho);
    };
    team.for_each_index(rows.len(), [&](i64 i) {
        const double potential = compute_potential(evaluator.softmins[i] - row_shift, rows.rho, eps, row_limit);
        row_term += store_potential(rows, f[i], rows.weights[i], potential, row_limit);
    });
    team.synchronize();
    // The iteration does not update columns without mass, but their potentials are the gradient in their weights. The
    // column pass has their softmins against f.
    team.for_each_index(columns.len(), [&](i64 j) {
        const double t = compute_target(columns, j, controller.current.g[j], stats.column_value);
        double potential = controller.current.g[j] + gauge.shift;
        if (t <= negligible_mass) {
            double softmin = gauge.shift + eps * log(columns.total / gauge.mass) + columns.get_offset(j) +
                             evaluator.gauge - eps * LN_2 * columns.log_sums[j];
            if (!isfinite(softmin)) {
                softmin = compute_column_softmin(j, f, eps) - eps * log(rows.total);
            }
            // A column with a significant surplus is part of the plan whose error was measured, and is kept.
            const double excess_potential = potential - softmin / compute_damping(columns.rho, eps);
            if (!is_column_active(t, exp(log(t) + excess_potential * (1 / eps + 1 / columns.rho)), negligible_mass)) {
                potential = compute_potential(softmin, columns.rho, eps, column_limit);
            }
        }
        column_term += store_potential(columns, g[j], columns.weights[j], potential, column_limit);
    });
    team.reduce(2, row_term, column_term, needs_f64);
    const double column_mass = totals.is_balanced() ? rows.total : columns.total;
    const double transport_cost = evaluator.results.transport_cost;
    // A negative mean of distances is rounding error.
    return {rows.total * row_term + column_mass * column_term - eps * (gauge.mass - rows.total * columns.total),
            transport_cost < 0 && COST_KERNEL != COST_MATRIX ? 0 : gauge.mass * transport_cost,
            stats.error * gauge.mass / ((rows.total + columns.total) / 2),
            eps,
            double(controller.iterations),
            needs_f64};
}
