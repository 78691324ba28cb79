// The device version of src/backend/sinkhorn/controller, which explains it and its constants. One thread runs it.
// `device_controller_matches_host` in src/cuda/sinkhorn/tests.rs feeds both the same statistics.
#pragma once
#include "sinkhorn/record.cuh"
#include "sinkhorn/solver/lbfgs.cuh"
#include "sinkhorn/solver/marginals.cuh"

constexpr double STAGE_RATIO = 3;
constexpr double STAGE_TOLERANCE = 0.02;
constexpr double INITIAL_STEP_LIMIT = 4;
constexpr double MAX_WARM_START_ERROR = 0.2;
constexpr i64 MAX_STALLED_ITERATIONS = 2000;
constexpr i64 PLATEAU_ITERATIONS = 60;
constexpr double PROGRESS_RATIO = 0.9;
constexpr int MAX_BACKTRACKS = 4;
constexpr double MAX_PLATEAU_CHANGE = 1e-4;
constexpr double MIN_RELATIVE_REFINED_ERROR = 1e-5;
constexpr double MIN_REFINED_ERROR = 1e-10;
constexpr double CERTIFIED_RESOLUTION = 1e-6;

// NaN gives `low`.
DEVICE double clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

struct ControllerConfig {
    double final_eps, tol;
    MarginalTotals totals;
    CostStatistics cost_statistics;
    double machine_epsilon, divergence;
    i64 column_count, iteration_limit, annealing_stage_count, is_fixed, is_symmetric, starts_from_kernel;
};

// An initialization from 0 up is a coarser level's solution, with that many annealing stages left.
enum Initialization { COLD_START = -2, WARM_START = -1 };

enum Event { COMMANDS_QUEUED, ITERATE_READY, NON_FINITE };
enum Refinement { REFINEMENT_QUEUED, AT_MINIMUM_ERROR, AT_ITERATION_LIMIT };
enum Phase { VALIDATE_WARM_START, EVALUATE, COMPLETE_DIRECTION, START_LINE_SEARCH, TEST_STEP, READ_ITERATE, FAILED };

struct PointVectors {
    double *g, *gradient, *preconditioner, *direct_update;
};

struct Controller {
    static constexpr int VECTOR_COUNT = 9 + Lbfgs::VECTOR_COUNT;

    ControllerConfig config;
    SemiDualStats stats;
    PointVectors current, trial;
    double* previous_stage;
    const double* softmins;
    Lbfgs lbfgs;
    i64 iterations, best_iteration;
    double last_eps, last_error, best_error;
    double step_length, initial_slope, step_limit, step_scale, error_scale, refined_tolerance;
    // They follow from `config`, `stage` and `stats`, and are kept because a single thread divides slowly.
    double balanced_tol, stage_eps, potential_rounding;
    int stage, rejection_count;
    Phase phase;
    SolveStatus termination;
    bool is_clipped, has_previous_stage, force_plain_step, use_f64, is_recovering, needs_first_scaling;

    // Queues the first evaluation. The first vector holds the initial potential, and the others are zero.
    DEVICE void start(const ControllerConfig& new_config, int initialization, double* vectors,
                      const double* row_softmins, CommandList& list) {
        config = new_config;
        const i64 len = config.column_count;
        current = {vectors, vectors + len, vectors + 2 * len, vectors + 3 * len};
        trial = {vectors + 4 * len, vectors + 5 * len, vectors + 6 * len, vectors + 7 * len};
        previous_stage = vectors + 8 * len;
        softmins = row_softmins;
        lbfgs.initialize(vectors + 9 * len, len);
        stats = {0, 0, infinity()};
        iterations = best_iteration = 0;
        last_eps = config.final_eps;
        last_error = best_error = refined_tolerance = infinity();
        step_limit = INITIAL_STEP_LIMIT;
        step_scale = error_scale = 1;
        balanced_tol = config.totals.subtract_total_mismatch(config.tol);
        potential_rounding = 0;
        termination = COMPLETED;
        has_previous_stage = force_plain_step = use_f64 = is_recovering = false;
        needs_first_scaling = config.is_fixed;
        set_stage(initialization > 0 ? initialization : 0);
        list.len = 0;
        if (initialization == COLD_START) {
            phase = start_cold(list);
        } else if (initialization != WARM_START || config.is_fixed || config.iteration_limit == 1) {
            phase = evaluate(list);
        } else {
            request_evaluation(current, list);
            list.request.preconditioner = list.request.direct_update = nullptr;
            phase = VALIDATE_WARM_START;
        }
    }

    // Replaces the executed commands by the next ones.
    DEVICE Event advance(const CommandResults& results, CommandList& list) {
        const double* history_products = results.scalars + FIRST_HISTORY_PRODUCT;
        list.len = 0;
        if (phase == READ_ITERATE) {
            return ITERATE_READY;
        }
        if (phase == VALIDATE_WARM_START) {
            phase = validate_warm_start(results.stats, list);
        } else if (phase == COMPLETE_DIRECTION) {
            lbfgs.run_second_loop(history_products, list);
            list.request_dot(lbfgs.direction, current.gradient, SLOPE);
            list.push(MAX_ABS, lbfgs.direction, nullptr, 0, 0, DIRECTION_NORM);
            phase = START_LINE_SEARCH;
        } else if (phase == START_LINE_SEARCH) {
            phase = start_line_search(results.scalars, list);
        } else if (phase == TEST_STEP && !accept_step(results, list)) {
            phase = backtrack(results, list);
        } else if (phase != FAILED) {
            if (phase == EVALUATE) {
                lbfgs.update_projections(history_products);
            }
            phase = choose_next_step(results.stats, list);
        }
        return phase == FAILED ? NON_FINITE : COMMANDS_QUEUED;
    }

    DEVICE bool repeat_if_imprecise(double transport_cost, CommandList& list) {
        if (!(config.is_fixed && !stats.is_f64 &&
              stats.rounding * config.final_eps > config.tol * fabs(transport_cost) * 8)) {
            return false;
        }
        use_f64 = true;
        iterations--;
        phase = evaluate(list);
        return true;
    }

    DEVICE Refinement refine(double excess, CommandList& list) {
        const double error = fmin(stats.error + stats.truncation + stats.rounding, refined_tolerance);
        const double min_error = fmax(MIN_RELATIVE_REFINED_ERROR * config.tol, MIN_REFINED_ERROR);
        if (error <= min_error) {
            return AT_MINIMUM_ERROR;
        }
        if (count_remaining_iterations() <= 0) {
            termination = ITERATION_LIMIT;
            return AT_ITERATION_LIMIT;
        }
        refined_tolerance = fmax(error * fmax(0.6 / excess, 0.01), min_error);
        is_recovering = false;
        reset_progress();
        phase = evaluate(list);
        return REFINEMENT_QUEUED;
    }

    DEVICE bool has_failed() const { return termination != COMPLETED; }
    DEVICE double get_negligible_mass(double accuracy) const {
        return 1e-3 * fmin(fmin(accuracy, config.tol), 1e-3) / config.column_count;
    }

    DEVICE double get_evaluation_accuracy() const {
        if (config.is_fixed) {
            return 16 * config.machine_epsilon * CERTIFIED_RESOLUTION;
        }
        const double value_accuracy =
            isinf(config.divergence)
                ? infinity()
                : fmax(10 * config.tol * (config.divergence / config.totals.row_total) / config.final_eps, 1e-14);
        return clamp(fmin(fmin(get_stage_tolerance(), refined_tolerance), value_accuracy), 1e-18, 0.05);
    }

   private:
    DEVICE i64 count_remaining_iterations() const { return config.iteration_limit - iterations; }

    DEVICE void set_stage(int new_stage) {
        double factor = 1;
#pragma unroll 1
        for (stage = 0; stage < new_stage; stage++) {
            factor *= STAGE_RATIO;
        }
        stage_eps = config.final_eps * factor;
        potential_rounding = estimate_potential_rounding(stats);
    }

    DEVICE double estimate_potential_rounding(const SemiDualStats& point) const {
        const double shift = config.totals.compute_gauge(point, stage_eps).shift;
        return 0x1p-52 * (fabs(point.row_value) + fabs(point.column_value) + fabs(shift)) / config.final_eps;
    }

    DEVICE void set_stats(const SemiDualStats& new_stats) {
        stats = new_stats;
        potential_rounding = estimate_potential_rounding(stats);
    }

    DEVICE double get_stage_tolerance() const {
        if (stage > 0 && !is_recovering) {
            return fmax(balanced_tol, STAGE_TOLERANCE);
        }
        const double rounding = stats.is_f64 ? stats.rounding + potential_rounding : 0;
        return fmin(error_scale == 1 ? balanced_tol : balanced_tol / error_scale,
                    fmax(refined_tolerance, 8 * rounding));
    }

    DEVICE void count_iteration(const SemiDualStats& point) {
        iterations++;
        last_eps = stage_eps;
        last_error = point.error;
    }

    DEVICE void reset_progress() {
        best_error = infinity();
        best_iteration = iterations;
    }

    DEVICE void request_evaluation(const PointVectors& point, CommandList& list) const {
        const double accuracy = get_evaluation_accuracy();
        list.request = {point.g,
                        point.gradient,
                        config.is_symmetric ? nullptr : point.preconditioner,
                        config.is_symmetric ? nullptr : point.direct_update,
                        stage_eps,
                        accuracy,
                        get_negligible_mass(accuracy),
                        !force_plain_step && !config.is_fixed && count_remaining_iterations() > 2,
                        use_f64,
                        needs_first_scaling && config.starts_from_kernel};
        list.push(EVALUATE_SEMI_DUAL);
    }

    DEVICE_NOINLINE Phase evaluate(CommandList& list) {
        if (stage > 0 && (count_remaining_iterations() <= 1 || has_failed())) {
            set_stage(0);
        }
        request_evaluation(current, list);
        lbfgs.request_projections(current.gradient, list);
        return EVALUATE;
    }

    DEVICE bool check_convergence() {
        const MarginalTotals& totals = config.totals;
        if (!totals.is_balanced() || totals.row_total != totals.column_total) {
            error_scale =
                fmax(totals.compute_gauge(stats, stage_eps).mass / ((totals.row_total + totals.column_total) / 2), 1.0);
        }
        return stage == 0 &&
               stats.error + stats.truncation + stats.rounding + potential_rounding <= get_stage_tolerance();
    }

    DEVICE Phase start_cold(CommandList& list) {
        if (!config.is_fixed && !config.is_symmetric) {
            set_stage(config.annealing_stage_count);
            if (config.totals.get_min_rho() > config.cost_statistics.mean) {
                list.push(INITIALIZE_POTENTIAL, current.g);
            }
        }
        return evaluate(list);
    }

    DEVICE Phase validate_warm_start(const SemiDualStats& point, CommandList& list) {
        const double tolerance = get_stage_tolerance();
        count_iteration(point);
        if (!(point.error + estimate_potential_rounding(point) * MAX_WARM_START_ERROR / tolerance <=
              MAX_WARM_START_ERROR)) {
            list.assign_scaled(current.g, 0, previous_stage);
            return start_cold(list);
        }
        if (point.error + point.rounding <= tolerance) {
            set_stats(point);
            if (check_convergence()) {
                return read_iterate(list);
            }
        }
        return evaluate(list);
    }

    DEVICE Phase choose_next_step(const SemiDualStats& point, CommandList& list) {
        const bool is_finite = isfinite(point.row_value + point.column_value + point.error);
        double tolerance = get_stage_tolerance();
        const bool is_near_noise = point.error < fmax(4 * point.rounding, tolerance) || config.is_fixed;
        const bool is_noisy = point.rounding > tolerance / 4 && is_near_noise;
        if (!point.is_f64 && (is_noisy || !is_finite)) {
            use_f64 = true;
            return evaluate(list);
        }
        if (!is_finite) {
            return FAILED;
        }
        set_stats(point);
        if (needs_first_scaling) {
            needs_first_scaling = false;
            return take_plain_step(list);
        }
        count_iteration(stats);
        if (stats.error < PROGRESS_RATIO * best_error) {
            best_error = stats.error;
            best_iteration = iterations;
        }
        const bool is_at_limit = count_remaining_iterations() <= 0;
        if (config.is_fixed) {
            return is_at_limit ? read_iterate(list) : take_plain_step(list);
        }
        if (check_convergence()) {
            termination = COMPLETED;
            return read_iterate(list);
        }
        if (has_failed() || is_at_limit) {
            termination = has_failed() ? termination : ITERATION_LIMIT;
            return read_iterate(list);
        }

        tolerance = get_stage_tolerance();
        if ((is_noisy && stats.rounding > tolerance / 2) || 3 * potential_rounding > config.tol) {
            termination = ROUNDING_LIMIT;
        } else if (iterations > 2 * best_iteration + MAX_STALLED_ITERATIONS) {
            termination = STALLED;
        }
        const bool is_limited_by_truncation =
            stage == 0 && stats.error < tolerance / 2 && stats.truncation > tolerance / 4;
        const bool is_plateau = iterations > best_iteration + PLATEAU_ITERATIONS && !config.is_symmetric;
        if (has_failed() || is_limited_by_truncation) {
            return evaluate(list);
        }
        if (stage > 0 && (stats.error <= tolerance || (is_recovering && is_plateau))) {
            return start_next_stage(list);
        }
        if (is_plateau && !is_recovering) {
            return start_recovery(list);
        }
        if (config.is_symmetric) {
            return take_averaged_step(list);
        }
        if (force_plain_step || count_remaining_iterations() == 1) {
            return take_plain_step(list);
        }
        lbfgs.run_first_loop(current.gradient, current.preconditioner, list);
        return COMPLETE_DIRECTION;
    }

    DEVICE Phase start_recovery(CommandList& list) {
        lbfgs.len = 0;
        is_recovering = true;
        has_previous_stage = false;
        step_limit = INITIAL_STEP_LIMIT;
        step_scale = 1;
        const double max_gap = config.cost_statistics.deviation / sqrt(get_stage_tolerance());
        set_stage(clamp(ceil(log(max_gap / config.final_eps) / log(STAGE_RATIO)), 1, 22));
        reset_progress();
        return evaluate(list);
    }

    DEVICE Phase start_next_stage(CommandList& list) {
        if (is_recovering) {
            list.push(ADD_SCALAR, current.g, nullptr, -stats.column_value);
        }
        list.assign_scaled(trial.g, 1, current.g);
        if (has_previous_stage) {
            list.push(AXPBY, current.g, previous_stage, -1 / STAGE_RATIO, 1 + 1 / STAGE_RATIO);
        }
        list.assign_scaled(previous_stage, 1, trial.g);
        set_stage(stage - 1);
        has_previous_stage = true;
        step_limit = INITIAL_STEP_LIMIT;
        reset_progress();
        return evaluate(list);
    }

    DEVICE Phase take_averaged_step(CommandList& list) {
        list.assign_scaled(trial.g, 1, softmins);
        list.push(AXPBY, current.g, trial.g, 0.5 / compute_damping(config.totals.get_min_rho(), stage_eps), 0.5);
        return evaluate(list);
    }

    DEVICE Phase take_plain_step(CommandList& list) {
        list.push(MULTIPLY, current.preconditioner, current.gradient);
        list.add_scaled(current.g, stage_eps, current.preconditioner);
        list.add_scaled(current.g, stage_eps, current.direct_update);
        force_plain_step = false;
        return evaluate(list);
    }

    // The vectors of the iterate stay in device memory.
    DEVICE Phase read_iterate(CommandList& list) const {
        list.push(COMPUTE_TRANSPORT_COST);
        return READ_ITERATE;
    }

    DEVICE Phase start_line_search(const double* scalars, CommandList& list) {
        if (!(scalars[SLOPE] > 0 && isfinite(scalars[SLOPE]))) {
            return restart_lbfgs(list);
        }
        is_clipped = lbfgs.len > 0 && step_limit < scalars[DIRECTION_NORM];
        step_length = (is_clipped ? step_limit / scalars[DIRECTION_NORM] : 1) * step_scale;
        initial_slope = scalars[SLOPE];
        rejection_count = 0;
        return evaluate_trial_point(list);
    }

    DEVICE Phase evaluate_trial_point(CommandList& list) {
        list.assign_scaled(trial.g, 1, current.g);
        list.add_scaled(trial.g, step_scale * stage_eps, current.direct_update);
        list.add_scaled(trial.g, step_length * stage_eps, lbfgs.direction);
        request_evaluation(trial, list);
        list.request_dot(lbfgs.direction, trial.gradient, SLOPE);
        lbfgs.request_projections(trial.gradient, list);
        return TEST_STEP;
    }

    DEVICE bool accept_step(const CommandResults& results, CommandList& list) {
        const SemiDualStats& point = results.stats;
        const double final_slope = results.scalars[SLOPE];
        const double increase = (point.row_value - stats.row_value) + (point.column_value - stats.column_value);
        const double noise =
            stage_eps * (stats.rounding + fmin(stats.truncation, get_stage_tolerance()) + potential_rounding);
        const bool slopes_show_ascent = final_slope >= 0 || (increase >= -noise && final_slope > -initial_slope);
        const bool has_ascended = increase > noise || (slopes_show_ascent && step_scale == 1);
        const bool is_plateau = has_ascended && fabs(point.error - stats.error) < MAX_PLATEAU_CHANGE * stats.error;
        step_scale = is_plateau ? 3 * step_scale : step_scale > 9 ? step_scale / 9 : 1;
        if (!(has_ascended && isfinite(increase))) {
            return false;
        }
        lbfgs.push_pair(step_length, current.gradient, trial.gradient, initial_slope, final_slope,
                        results.scalars + FIRST_HISTORY_PRODUCT, list);
        const PointVectors previous = current;
        current = trial;
        trial = previous;
        step_limit *= is_clipped ? 2 : 1;
        return true;
    }

    DEVICE Phase backtrack(const CommandResults& results, CommandList& list) {
        count_iteration(results.stats);
        if (rejection_count == MAX_BACKTRACKS || count_remaining_iterations() <= 1) {
            return restart_lbfgs(list);
        }
        step_limit = fmax(INITIAL_STEP_LIMIT, step_limit / 2);
        step_length *= clamp(initial_slope / (initial_slope - results.scalars[SLOPE]), 0.1, 0.5);
        rejection_count++;
        is_clipped = false;
        return evaluate_trial_point(list);
    }

    DEVICE Phase restart_lbfgs(CommandList& list) {
        lbfgs.len = 0;
        force_plain_step = true;
        step_limit = INITIAL_STEP_LIMIT;
        step_scale = 1;
        return evaluate(list);
    }
};
