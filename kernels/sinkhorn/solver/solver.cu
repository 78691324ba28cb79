// Whole Sinkhorn solves in one launch: validation, eps, every iteration, the error estimates and the solution, and for
// a divergence all three terms. Each team takes every `team_count`-th problem of the batch.
//
// A solve is suspended when it needs the f64 module, or when it has used the launch's iterations. Its shared state is
// then saved to global memory, and a later launch resumes it.
//
// ALLOW_SPILLS: the code between the passes shares their register limit.
// SLOW_COMPILATION: each variant takes about 15 s.
#define INLINES_COST_TILES
#include "sinkhorn/load.cuh"
#include "sinkhorn/solver/accuracy.cuh"
#include "sinkhorn/solver/divergence.cuh"
#include "sinkhorn/solver/solution.cuh"

enum RunState { RUNNING, NEEDS_F64, FINISHED };

struct IterationReport {
    double iterations, eps, target_eps, marginal_error;
};

// Read by the host after a launch. `status` is valid once the solve has finished.
struct SolveProgress {
    i64 run_state, status;
    // The iterations of this launch, and the last of them.
    i64 report_count;
    IterationReport last_report;
};

struct SolveDescriptor {
    ProblemDescriptor problem;
    // Columns, or null.
    Matrix warm_start[2], row_counts;
    // `relative_eps` applies if `eps` is zero.
    double eps, relative_eps;
    Accuracy accuracy;
    // An `Initialization`, if there is a warm start.
    i64 initialization, is_transposed;
    Record record;
    // Each has room for every input that the columns or the rows can be.
    double *vectors, *softmins, *unscaled_weights;
    // STATE_BYTES bytes.
    void* saved_state;
};

struct SolverArgs {
    TeamArgs team;
    const SolveDescriptor* descriptors;
    i64 problem_count, is_resumed;
    double tol, machine_epsilon;
    i64 iteration_limit, is_fixed, starts_from_zero;
    // The iterations of one problem after which this launch suspends it.
    i64 iteration_budget;
    SolveProgress* progress;
    // If not null, every iteration of the only problem.
    IterationReport* reports;
    // If not null, each problem's value at its index in `value_indices`.
    OutputBuffer values;
    const i64* value_indices;
    // `scratch_len` doubles for each team.
    double* scratch;
    i64 scratch_len;
    // If not null, the host runs the controller: the only problem executes `commands`, and writes `results`.
    const CommandList* commands;
    CommandResults* results;
};

// What follows the commands of the current term. It has none before SELECT_TERM.
enum TermStep { SELECT_TERM, START_CONTROLLER, ADVANCE_CONTROLLER };

struct SolverState {
    Evaluator evaluator;
    Controller controller;
    DivergenceTerms terms;
    CostStatistics cost_statistics[3];
    SolveProgress progress;
    int term;
    Event event;
    TermStep step;
    bool is_packed_f32, has_equal_inputs;
};

DEVICE SolverState& get_state() { return get_shared_state<SolverState>(); }

DEVICE void finish_solve(SolveStatus status) {
    run_serially([&] {
        get_state().progress.run_state = FINISHED;
        get_state().progress.status = status;
    });
}

DEVICE void request_f64() {
    run_serially([] { get_state().progress.run_state = NEEDS_F64; });
}

// Whether both inputs have the same points, weights and penalty.
DEVICE bool compare_inputs() {
    const Problem& problem = get_problem();
    const ProblemInput& first = problem.descriptor.inputs[0];
    const ProblemInput& second = problem.descriptor.inputs[1];
    if (COST_KERNEL == COST_MATRIX || first.operand.rows != second.operand.rows || first.rho != second.rho ||
        problem.weights[0].total != problem.weights[1].total) {
        return false;
    }
    bool differs = false;
    get_team().for_each_index(first.operand.rows, [&](i64 i) {
        differs |= first.normalised_weights[i] != second.normalised_weights[i];
        for (i64 k = 0; !differs && k < first.operand.cols; k++) {
            differs = first.operand.at<double>(i, k) != second.operand.at<double>(i, k);
        }
    });
    return !get_team().reduce_any(differs);
}

DEVICE bool has_finite_warm_start(const SolveDescriptor& descriptor) {
    bool is_finite = true;
    for (const Matrix& potential : descriptor.warm_start) {
        get_team().for_each_index(potential.rows, [&](i64 i) { is_finite &= isfinite(potential.at<double>(i, 0)); });
    }
    return !descriptor.warm_start[0].data || !get_team().reduce_any(!is_finite);
}

DEVICE_NOINLINE void load_problem(const SolveDescriptor& descriptor) {
    SolverState& state = get_state();
    copy_struct(state.evaluator.problem.descriptor, descriptor.problem);
    run_serially([&] {
        state.evaluator.softmins = descriptor.softmins;
        state.evaluator.unscaled_weights = descriptor.unscaled_weights;
        state.evaluator.needs_curvature = false;
        state.evaluator.results = {};
        state.terms = {};
        state.terms.pending_mask = descriptor.record.term_count == 3 ? 6 : 0;
        state.progress = {RUNNING, COMPLETED};
        state.term = 0;
        state.step = SELECT_TERM;
        state.is_packed_f32 = IS_F32;
    });
    if (!(load_weights() && has_finite_warm_start(descriptor) && load_points())) {
        return finish_solve(INVALID_INPUT);
    }
    const bool has_equal_inputs = compare_inputs();
    run_serially([&] { state.has_equal_inputs = has_equal_inputs; });
}

// Returns false if the term needs the f64 module.
DEVICE_NOINLINE bool select_current_term(const SolveDescriptor& descriptor) {
    const int term = get_state().term;
    const int row_input = term == 0 ? descriptor.is_transposed : term - 1;
    select_term(row_input, term == 0 ? 1 - row_input : row_input);
    if (IS_F32 && !get_problem().fits_f32) {
        request_f64();
        return false;
    }
    return true;
}

DEVICE_NOINLINE void restore_state(const SolveDescriptor& descriptor) {
    SolverState& state = get_state();
    copy_struct(state, *(const SolverState*)descriptor.saved_state);
    const bool is_promoted = !IS_F32 && state.is_packed_f32;
    get_team().synchronize();
    run_serially([&] {
        state.progress.run_state = RUNNING;
        state.progress.report_count = 0;
        state.is_packed_f32 = IS_F32;
        // The memory of the stored tiles fits only f32.
        if (is_promoted) {
            state.evaluator.problem.descriptor.inputs[0].stored_tiles = nullptr;
        }
    });
    if (is_promoted) {
        load_points();
        if (state.step != SELECT_TERM) {
            select_current_term(descriptor);
        }
    }
}

// The row weights of the kernel exp(-C / eps): 1, or the row's count, for each row with weight.
DEVICE void write_unscaled_weights(const SolveDescriptor& descriptor) {
    const ProblemSide& rows = get_problem().sides[0];
    auto get_count = [&](i64 i) {
        return descriptor.row_counts.data ? descriptor.row_counts.at<double>(i, 0) : rows.weights[i] > 0;
    };
    double total = 0;
    get_team().for_each_index(rows.len(), [&](i64 i) { total += get_count(i); });
    total = get_team().reduce_sum(total);
    get_team().for_each_index(rows.len(), [&](i64 i) { descriptor.unscaled_weights[i] = get_count(i) / total; });
}

DEVICE Accuracy get_accuracy(const SolveDescriptor& descriptor) {
    const SolverState& state = get_state();
    if (descriptor.record.term_count == 1) {
        return descriptor.accuracy;
    }
    // The estimate will change, so the factor of 2 usually saves another round.
    return {state.term == 0, true, state.term == 0 && state.terms.is_perturbation,
            state.terms.is_refining ? fabs(state.terms.value) / 2 : infinity()};
}

// The column potential that the current term starts from, or null.
DEVICE Matrix get_warm_start(const SolveDescriptor& descriptor) {
    const SolverState& state = get_state();
    const int side = state.term > 0 || !descriptor.is_transposed;
    if (!state.terms.is_refining) {
        return state.term == 0 ? descriptor.warm_start[side] : Matrix{};
    }
    const int source_term = state.term == 0 && state.terms.is_perturbation ? 1 + side : state.term;
    return {descriptor.record.get_potential(source_term, side), F64, 0, 1, 1, 1};
}

DEVICE bool is_term_symmetric(const SolverArgs& args) {
    const SolverState& state = get_state();
    const ProblemSide* sides = state.evaluator.problem.sides;
    return !args.is_fixed && (state.term == 0 ? state.has_equal_inputs : sides[0].rho == sides[1].rho);
}

// Queues the commands that precede the controller's. One thread runs it.
DEVICE void queue_preparation(const SolveDescriptor& descriptor, const SolverArgs& args) {
    SolverState& state = get_state();
    CommandList& list = state.evaluator.list;
    list.len = 0;
    if (state.term == 0 && state.evaluator.problem.descriptor.inputs[0].stored_tiles) {
        list.push(STORE_TILES);
    }
    // Neither fixed iterations nor a symmetric term of a divergence use the statistics, except for eps.
    state.evaluator.results.cost_statistics =
        state.terms.is_refining ? state.cost_statistics[state.term] : CostStatistics{};
    const bool needs_statistics =
        state.term == 0 ? !args.is_fixed || descriptor.eps == 0 : !args.is_fixed && !is_term_symmetric(args);
    if (needs_statistics && !state.terms.is_refining) {
        list.push(COMPUTE_COST_STATISTICS);
    }
    state.step = START_CONTROLLER;
}

DEVICE_NOINLINE void start_controller(const SolveDescriptor& descriptor, const SolverArgs& args, double* scratch) {
    SolverState& state = get_state();
    const ProblemSide& rows = state.evaluator.problem.sides[0];
    const ProblemSide& columns = state.evaluator.problem.sides[1];
    const bool is_first = state.term == 0 && !state.terms.is_refining;
    double eps = is_first ? descriptor.eps : state.terms.summaries[0].eps;
    CostStatistics& statistics = state.cost_statistics[state.term];
    run_serially([&] { statistics = state.evaluator.results.cost_statistics; });
    if (!isfinite(statistics.mean + statistics.deviation)) {
        return finish_solve(INVALID_INPUT);
    }
    if (eps == 0) {
        eps = descriptor.relative_eps * compute_cost_scale(statistics, scratch);
        if (!(eps >= 0x1p-1022 && isfinite(eps))) {
            run_serially([&] { state.terms.summaries[0].eps = eps; });
            return finish_solve(EPS_OUT_OF_RANGE);
        }
    }

    const Matrix warm_start = get_warm_start(descriptor);
    const i64 len = columns.len();
    get_team().for_each_index(len, [&](i64 j) {
        for (int vector = 0; vector < Controller::VECTOR_COUNT; vector++) {
            descriptor.vectors[vector * len + j] = vector == 0 && warm_start.data ? warm_start.at<double>(j, 0) : 0;
        }
    });
    const bool starts_from_kernel = args.is_fixed && !warm_start.data && !args.starts_from_zero;
    if (starts_from_kernel) {
        write_unscaled_weights(descriptor);
    }
    run_serially([&] {
        // As `count_annealing_stages` in src/transport/sinkhorn/normalised.rs.
        const double stage_count = clamp(round(log(0.1 * statistics.interaction / eps) / log(STAGE_RATIO)), 0,
                                         COST_KERNEL == COST_MATRIX ? 12 : 40);
        const ControllerConfig config = {eps,
                                         args.tol,
                                         {rows.total, columns.total, rows.rho, columns.rho},
                                         statistics,
                                         args.machine_epsilon,
                                         get_accuracy(descriptor).divergence,
                                         len,
                                         args.iteration_limit,
                                         i64(stage_count),
                                         args.is_fixed,
                                         is_term_symmetric(args),
                                         starts_from_kernel};
        const int initialization = !warm_start.data ? COLD_START : is_first ? descriptor.initialization : WARM_START;
        state.evaluator.needs_curvature = false;
        state.controller.start(config, initialization, descriptor.vectors, descriptor.softmins, state.evaluator.list);
        state.step = ADVANCE_CONTROLLER;
    });
}

// As `accept_or_refine` in src/transport/sinkhorn/driver.rs. Returns the term's `min_divergence`, or a negative number
// if it has queued more commands.
DEVICE double accept_or_refine(const SolveDescriptor& descriptor, double* scratch) {
    SolverState& state = get_state();
    Controller& controller = state.controller;
    CommandList& list = state.evaluator.list;
    run_serially([&] { controller.repeat_if_imprecise(state.evaluator.results.transport_cost, list); });
    if (list.len > 0 || controller.config.is_fixed || controller.has_failed()) {
        return list.len > 0 ? -1 : 0;
    }
    const Accuracy accuracy = get_accuracy(descriptor);
    const ErrorEstimate estimate = estimate_errors(controller, accuracy, scratch);
    if (estimate.excess <= 1) {
        return estimate.min_divergence;
    }
    run_serially([&] { controller.refine(estimate.excess, list); });
    // A divergence that is not known yet may still require a better start.
    return list.len > 0                                                                 ? -1
           : accuracy.is_term && isinf(accuracy.divergence) && !controller.has_failed() ? estimate.min_divergence
                                                                                        : 0;
}

// Writes the current term's solution, and selects the next term or finishes the solve.
DEVICE_NOINLINE void finish_term(const SolveDescriptor& descriptor, double min_divergence) {
    SolverState& state = get_state();
    const Record& record = descriptor.record;
    const int row_side = state.term == 0 && descriptor.is_transposed;
    TermSummary summary = write_solution(state.controller, record.get_potential(state.term, row_side),
                                         record.get_potential(state.term, 1 - row_side));
    // With equal inputs, the terms are one problem, and cancel exactly.
    const bool is_shared = record.term_count == 3 && state.has_equal_inputs;
    summary.min_divergence = is_shared ? 0 : min_divergence;
    get_team().for_each_index(is_shared ? 4 * record.n : 0, [&](i64 i) {
        record.get_potential(1, 0)[i] = record.get_potential(0, 0)[i < 2 * record.n ? i : i - 2 * record.n];
    });
    run_serially([&] {
        DivergenceTerms& terms = state.terms;
        const Problem& problem = state.evaluator.problem;
        summary.iterations += terms.summaries[state.term].iterations;
        terms.summaries[state.term] = summary;
        state.step = SELECT_TERM;
        if (is_shared) {
            terms.summaries[1] = terms.summaries[2] = summary;
            terms.pending_mask = 0;
        }
        if (record.term_count == 1) {
            terms.value = summary.value;
        } else if (terms.pending_mask == 0) {
            terms.start_round(problem.weights[0].total, problem.weights[1].total,
                              problem.descriptor.inputs[0].rho == problem.descriptor.inputs[1].rho);
        }
        state.progress.status = state.controller.has_failed()                      ? state.controller.termination
                                : isfinite(summary.value + summary.transport_cost) ? COMPLETED
                                                                                   : INVALID_INPUT;
        if (state.progress.status != COMPLETED || terms.pending_mask == 0) {
            state.progress.run_state = FINISHED;
        } else {
            state.term = __ffs(terms.pending_mask) - 1;
            terms.pending_mask &= terms.pending_mask - 1;
        }
    });
}

DEVICE void advance_controller(IterationReport* reports) {
    SolverState& state = get_state();
    Controller& controller = state.controller;
    const i64 previous_iterations = controller.iterations;
    state.event = controller.advance(state.evaluator.results, state.evaluator.list);
    if (controller.iterations > previous_iterations) {
        SolveProgress& progress = state.progress;
        progress.last_report = {double(controller.iterations), controller.last_eps, controller.config.final_eps,
                                controller.last_error};
        if (reports && get_team().rank == 0) {
            reports[progress.report_count] = progress.last_report;
        }
        progress.report_count++;
    }
}

DEVICE_NOINLINE void process_results(const SolveDescriptor& descriptor, const SolverArgs& args) {
    SolverState& state = get_state();
    double* scratch = args.scratch + get_team().index * args.scratch_len;
    if (state.step == START_CONTROLLER) {
        return start_controller(descriptor, args, scratch);
    }
    run_serially([&] { advance_controller(args.reports); });
    if (state.event == NON_FINITE) {
        finish_solve(INVALID_INPUT);
    } else if (state.event == ITERATE_READY) {
        const double min_divergence = accept_or_refine(descriptor, scratch);
        if (!(min_divergence < 0)) {
            finish_term(descriptor, min_divergence);
        }
    }
}

// Runs until the solve has finished or must be suspended, or else the host's commands.
DEVICE void run_solve(const SolveDescriptor& descriptor, const SolverArgs& args) {
    SolverState& state = get_state();
    while (state.progress.run_state == RUNNING &&
           (args.commands || state.progress.report_count < args.iteration_budget)) {
        if (state.step == SELECT_TERM) {
            if (!select_current_term(descriptor)) {
                return;
            }
            run_serially([&] { queue_preparation(descriptor, args); });
        }
        if (args.commands) {
            copy_struct(state.evaluator.list, *args.commands);
        } else if (IS_F32 && state.step == ADVANCE_CONTROLLER && state.controller.use_f64) {
            return request_f64();
        }
        execute_commands();
        if (args.commands) {
            if (get_team().rank == 0) {
                copy_struct(*args.results, state.evaluator.results);
            }
            return;
        }
        process_results(descriptor, args);
    }
}

// One thread writes a finished solve's summaries and value.
DEVICE void write_summaries(const Record& record, const SolverArgs& args, i64 index) {
    const SolverState& state = get_state();
    const double value = state.progress.status == COMPLETED ? state.terms.value : infinity() - infinity();
    record.get_loss() = {double(state.progress.status), double(state.term), value};
    for (int term = 0; term < record.term_count; term++) {
        record.get_summary(term) = state.terms.summaries[term];
    }
    if (args.values.data) {
        args.values.store(args.value_indices[index], value);
    }
}

KERNEL(solve_problems, SolverArgs, CostTile::MIN_BLOCKS_PER_SM) {
    Team& team = get_team();
    team.initialize(args.team);
    SolverState& state = get_state();
    for (i64 index = team.index; index < args.problem_count; index += args.team.team_count) {
        const SolveDescriptor& descriptor = args.descriptors[index];
        const i64 run_state = args.is_resumed ? args.progress[index].run_state : RUNNING;
        if (!args.is_resumed) {
            load_problem(descriptor);
        } else if (run_state == FINISHED) {
            continue;
        } else if (!args.commands &&
                   IS_F32 != (run_state == RUNNING && ((const SolverState*)descriptor.saved_state)->is_packed_f32)) {
            continue;
        } else {
            restore_state(descriptor);
        }
        run_solve(descriptor, args);
        if (team.is_leader()) {
            args.progress[index] = state.progress;
            if (state.progress.run_state == FINISHED && !args.commands) {
                write_summaries(descriptor.record, args, index);
            }
        }
        if (team.rank == 0 && state.progress.run_state != FINISHED) {
            copy_struct(*(SolverState*)descriptor.saved_state, state);
        }
    }
}
