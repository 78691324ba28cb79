// Reductions of solved plans, and the gradients of values and divergences, for a batch in one launch.
//
// Each team loads a problem, and runs the fused passes of plan_pass.cuh on it. The gradient of a value in x[i] is the
// sum over j of P[i][j] dC[i][j] / dx[i]: the row's mass times a mean under its softmax. That of a divergence subtracts
// half of the symmetric term's gradients in both of its sides (Feydy et al., 2019).
//
// ALLOW_SPILLS: with tensor-core tiles in f32, a few bytes are stored once and reloaded before each pass.
// SLOW_COMPILATION: a variant takes about 20 s.
#include "sinkhorn/load.cuh"
#include "sinkhorn/plan_outputs.cuh"

struct PlanDescriptor {
    ProblemDescriptor problem;
    PlanJob job;
};

struct PlanArgs {
    TeamArgs team;
    const PlanDescriptor* descriptors;
    i64 descriptor_count;
    // Set for an f64 launch that runs only the jobs that the f32 launch before it has left.
    i64 is_fallback;
    // May be null.
    ErrorFlags* error_flags;
    // If not null, it is set to 1 if a job needs the f64 module.
    double* fallback_flag;
};

// A job's steps: for each input, the passes whose sum is its gradient. The first is over the term xy, and the other two
// over the sides of the input's symmetric term.
struct Step {
    static constexpr int COUNT = 6;

    // `side` of `term` gives the rows.
    int term, side;
    bool is_active;
    Contribution contribution;

    // The current step.
    DEVICE Step() {
        const PlanState& state = get_plan_state();
        const PlanJob& job = state.job;
        const ProblemInput* inputs = get_problem().descriptor.inputs;
        const int input = state.step_index / 3;
        const int pass = state.step_index % 3;
        // With equal penalties, both sides of a symmetric term have the same gradient.
        const int last_pass = job.record.term_count == 1 ? 0 : inputs[0].rho == inputs[1].rho ? 1 : 2;
        term = pass == 0 ? 0 : 1 + input;
        side = pass == 2 ? 1 - input : input;
        is_active = pass <= last_pass && (job.kind == LOSS_GRADIENTS ? !!job.geometry_outputs[input].data : input == 0);
        contribution = {pass == 0 ? 1 : last_pass == 1 ? -1 : -0.5, pass == 0, pass == last_pass};
    }
};

// Selects the step's term. Returns whether T can represent its points.
DEVICE bool load_term() {
    const Record& record = get_plan_state().job.record;
    const Step step;
    select_term(step.term == 0 ? step.side : step.term - 1, step.term == 0 ? 1 - step.side : step.term - 1);
    write_column_bias(record.get_potential(step.term, 1 - step.side), record.get_summary(step.term).eps);
    return !IS_F32 || get_problem().fits_f32;
}

// Runs the step's pass, and merges its splits. Returns whether T can represent the softmins.
DEVICE bool normalise_rows() {
    const PlanJob& job = get_plan_state().job;
    prepare_pass();
    get_team().synchronize();
    if (HAS_F16_PRODUCT && get_plan_state().pass.is_f16) {
        run_plan_pass<TensorCoreProduct<POINT_FORMAT>>();
    } else if (job.uses_tensor_cores) {
        run_plan_pass<TensorCoreProduct<FULL_RANGE_FORMAT>>();
    } else {
        run_plan_pass<ScalarProduct>();
    }
    get_team().synchronize();
    const Step step;
    const double* f = job.record.get_potential(step.term, step.side);
    double* softmins = job.softmins ? job.softmins + (f - job.record.get_potential(0, 0)) : nullptr;
    return merge_rows(job.kind == ENTRIES || job.kind == LOSS_GRADIENTS ? f : nullptr, softmins) || !IS_F32;
}

DEVICE void write_step_results() {
    const PlanJob& job = get_plan_state().job;
    if (job.kind == ENTRIES || (COST_KERNEL == COST_MATRIX && job.kind == LOSS_GRADIENTS)) {
        write_entries();
    } else if (job.kind != SOFTMINS) {
        const bool is_cosine = COST_KERNEL != COST_MATRIX && job.kind != MEAN && get_problem().descriptor.is_cosine;
        const auto [coefficient, is_first, is_last] = Step().contribution;
        if (job.uses_tensor_cores) {
            write_products<TensorCoreProduct<POINT_FORMAT>>({coefficient, is_first, is_last && !is_cosine});
        } else {
            write_products<ScalarProduct>({coefficient, is_first, is_last && !is_cosine});
        }
        if (is_cosine && is_last) {
            write_cosine_gradient(get_problem().sides[0].input);
        }
    }
}

// Returns false if the job needs f64. The f64 module then overwrites every output.
DEVICE bool run_job() {
    PlanState& state = get_plan_state();
    const PlanJob& job = state.job;
    if (job.is_loaded) {
        copy_struct(state.term, *job.saved_term);
    } else {
        const bool is_loss = job.kind == LOSS_GRADIENTS;
        const bool needs_points = !is_loss || job.geometry_outputs[0].data || job.geometry_outputs[1].data;
        const bool is_solved = job.record.get_loss().status == COMPLETED;
#pragma unroll 1
        for (int term = 0; IS_F32 && is_solved && needs_points && term < job.record.term_count; term++) {
            if (job.record.get_summary(term).needs_f64 != 0) {
                return false;
            }
        }
        // A plan that is not a loss's has validated weights with any totals, and its zero vectors may have weight.
        if (!(is_solved && (load_weights() || !is_loss) && (!needs_points || load_points(!is_loss)))) {
            write_failure();
            return true;
        }
    }
#pragma unroll 1
    for (int input = 0; input < 2; input++) {
        if (job.weight_outputs[input].data) {
            write_weight_gradient(input);
        }
    }
    run_serially([&] { state.step_index = 0; });
    while (state.step_index < Step::COUNT) {
        if (Step().is_active) {
            if (!(job.is_loaded || load_term()) || !(job.first_row > 0 || normalise_rows())) {
                return false;
            }
            write_step_results();
        }
        run_serially([&] { state.step_index++; });
    }
    if (job.saved_term && !job.is_loaded && get_team().rank == 0) {
        copy_struct(*job.saved_term, state.term);
    }
    return true;
}

KERNEL(reduce_plans, PlanArgs, CostTile::MIN_BLOCKS_PER_SM) {
    Team& team = get_team();
    PlanState& state = get_plan_state();
    team.initialize(args.team);
    run_serially([&] {
        state.error_flags = args.error_flags;
        state.descriptor_index = team.index;
    });
    while (state.descriptor_index < args.descriptor_count) {
        const PlanDescriptor& descriptor = args.descriptors[state.descriptor_index];
        if (!args.is_fallback || descriptor.job.status->needs_f64 != 0) {
            copy_struct(state.term.problem.descriptor, descriptor.problem);
            copy_struct(state.job, descriptor.job);
            const bool is_complete = run_job();
            // Another block of a fallback launch may not have read the status yet.
            if (team.is_leader() && !args.is_fallback) {
                *state.job.status = {(double)!is_complete, is_complete ? get_problem().softmax_scale_log2 : 0};
                if (!is_complete && args.fallback_flag) {
                    *args.fallback_flag = 1;
                }
            }
        }
        run_serially([&] { state.descriptor_index += args.team.team_count; });
    }
}
