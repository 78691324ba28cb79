// The weight-decay Wasserstein distance of an n x m cost matrix, in f64, with its root search on the device.
// src/backend/wdwd.rs derives the equations, and runs the same search on the host.
//
// A step is one fused pass over the costs, with a thread for every few entries. A launch runs one step: each block
// reduces the previous step's partial sums and advances its own copy of the state, so no grid barrier is needed.
// Launches after convergence return at once. A launch of one block runs every remaining step.
#include "common/lambert.cuh"
#include "common/matrix.cuh"
#include "common/thread_group.cuh"

// With d = c - min c, w = W0(a d - t e^-t), e = exp(-w) and v = e / (1 + w), over the entries with d > 0.
enum SearchSum { SUM_E, SUM_V, SUM_EV, SUM_W, SUM_VD, SUM_ED, SUM_WW, SUM_COUNT };
static_assert(SUM_COUNT == 7, "SUM_COUNT is 7 in src/cuda");

// FIND_MINIMUM and COUNT_MINIMA use the first one and two of the sums.
enum WdwdPhase { FIND_MINIMUM, COUNT_MINIMA, SEARCH, WRITE_PLAN, FAIL, DONE };

struct WdwdState {
    i64 phase, iterations;
    double min_cost, cheapest_count;
    // `low` and `high` are values of t with a negative and a positive residual.
    double t, a, low, high, error;
    double z, value, transport_cost;
};

struct WdwdArgs {
    Matrix costs;
    double lambda, max_cost, tolerance, max_rounding_error;
    i64 max_iterations;
    // The index of this launch, its blocks, and those of the previous launch.
    i64 step, block_count, previous_block_count;
    // Both alternate between two halves with the parity of `step`. A half of `partials` is [SUM_COUNT][partial_stride].
    WdwdState* states;
    double* partials;
    i64 partial_stride;
    OutputBuffer plan;
    // Receives the first `summary_len` of the value, the transport cost and the iteration count.
    double* summary;
    i64 summary_len;
    ErrorFlags* error_flags;
};

typedef double Sums[SUM_COUNT];

// One Newton step on t and a, from -sum(phi) and Z with their derivatives in a and t. Returns true on convergence.
DEVICE bool take_newton_step(WdwdState& state, const WdwdArgs& args, const double (&phi)[3], const double (&z)[3]) {
    const double t = state.t;
    const double a = state.a;
    const double correction = -phi[0] / phi[1];
    const double relative_correction = fabs(correction / a);
    const double residual = log(args.lambda * a * z[0]) + correction * (1 / a + z[1] / z[0]);
    const double error = fmax(relative_correction, fabs(residual) / fmax(t, 1.0));
    if (error <= args.tolerance || (error <= args.max_rounding_error && error >= state.error)) {
        return true;
    }
    state.a = fmax(a + correction, a / 8);
    state.error = error;
    if (relative_correction > 0.1 * fmin(fabs(residual), 1.0)) {
        return false;
    }
    state.low = residual < 0 ? t : state.low;
    state.high = residual < 0 ? state.high : t;
    const double a_t = -phi[2] / phi[1];
    const double derivative = t * (a_t / a + (z[2] + z[1] * a_t) / z[0]);
    const double newton_t = t * exp(-residual / derivative);
    const double max_t = t < 1 ? 1 : 1.5 * t;
    state.t = derivative > 0 && state.low <= newton_t && newton_t <= state.high ? fmin(newton_t, max_t)
              : isfinite(state.high)                                            ? (state.low + state.high) / 2
                                                                                : max_t;
    state.a *= pow(state.t / t, fmin(fmax(t * a_t / a, -4.0), 4.0));
    return false;
}

DEVICE void advance_search(WdwdState& state, const WdwdArgs& args, const Sums& sums) {
    const double t = state.t;
    const double count = state.cheapest_count;
    const double exp_t = exp(t);
    const double shift_derivative = (1 - t) / exp_t;
    const double phi[3] = {sums[SUM_W] - count * t, sums[SUM_VD], -shift_derivative * sums[SUM_V] - count};
    const double z[3] = {sums[SUM_E] + count * exp_t,
                         (sums[SUM_V] - sums[SUM_E] - t * exp(-t) * sums[SUM_EV]) / state.a,
                         shift_derivative * sums[SUM_EV] + count * exp_t};
    bool is_finite = true;
#pragma unroll
    for (int index = 0; index < 3; index++) {
        is_finite &= isfinite(phi[index]) && isfinite(z[index]);
    }
    state.iterations++;
    if (is_finite && take_newton_step(state, args, phi, z)) {
        state.phase = WRITE_PLAN;
        state.z = z[0];
        state.transport_cost = state.min_cost + sums[SUM_ED] / z[0];
        state.value = state.transport_cost + args.lambda / 2 * (sums[SUM_WW] + count * t * t);
    } else if (!is_finite || state.iterations == args.max_iterations) {
        state.phase = FAIL;
    }
}

// Moves to the next step, given the totals of the current one.
DEVICE void advance_state(WdwdState& state, const WdwdArgs& args, const Sums& sums) {
    const double entry_count = args.costs.rows * args.costs.cols;
    if (state.phase == FIND_MINIMUM) {
        state.min_cost = -sums[0];
        state.phase = isfinite(sums[0]) ? COUNT_MINIMA : FAIL;
    } else if (state.phase == COUNT_MINIMA) {
        const double mean = sums[1] / entry_count;
        state.cheapest_count = sums[0];
        state.t = fmin(mean / (args.lambda * entry_count), 0.5);
        state.a = state.t * exp(-state.t) / mean;
        state.high = state.error = infinity();
        state.phase = SEARCH;
        // The plan is uniform to the precision of f64.
        if (state.t < 1e-280) {
            state.t = state.a = 0;
            state.z = entry_count;
            state.value = state.transport_cost = state.min_cost + mean;
            state.phase = WRITE_PLAN;
        }
    } else if (state.phase == SEARCH) {
        advance_search(state, args, sums);
    } else {
        state.phase = DONE;
    }
}

// Reduces each sum over the block. FIND_MINIMUM has the maximum of -c instead.
DEVICE void reduce_sums(const WdwdState& state, Sums& sums) {
    const ThreadGroup block(BLOCK_THREADS);
    if (state.phase == FIND_MINIMUM) {
        sums[0] = block.reduce(sums[0], Max());
        return;
    }
#pragma unroll
    for (int index = 0; index < SUM_COUNT; index++) {
        if (state.phase == SEARCH || (state.phase == COUNT_MINIMA && index < 2)) {
            sums[index] = block.reduce(sums[index], Sum());
        }
    }
}

DEVICE void clear_sums(const WdwdState& state, Sums& sums) {
#pragma unroll
    for (int index = 0; index < SUM_COUNT; index++) {
        sums[index] = state.phase == FIND_MINIMUM ? -infinity() : 0;
    }
}

// Runs this thread's part of the current step. FAIL writes NaN to every output.
DEVICE void run_step(const WdwdState& state, const WdwdArgs& args, Sums& sums) {
    const Matrix& costs = args.costs;
    const double shift = state.t * exp(-state.t);
    const double nan = infinity() - infinity();
    const bool is_contiguous = costs.col_stride == 1 && costs.row_stride == costs.cols;
    clear_sums(state, sums);
    for (i64 index = get_global_thread_index(); index < costs.rows * costs.cols;
         index += args.block_count * BLOCK_THREADS) {
        const double cost =
            is_contiguous ? costs.load_offset<double>(index) : costs.at<double>(index / costs.cols, index % costs.cols);
        const double d = cost - state.min_cost;
        if (state.phase == FIND_MINIMUM) {
            sums[0] = fmax(sums[0], fabs(cost) <= args.max_cost ? -cost : infinity());
            continue;
        }
        if (state.phase == COUNT_MINIMA) {
            sums[0] += d == 0;
            sums[1] += d;
            continue;
        }
        const double w = d > 0 ? compute_lambert_w(fma(d, state.a, -shift)) : -state.t;
        const double e = exp(-w);
        if (state.phase != SEARCH) {
            args.error_flags->check_finite(args.plan.store(index, state.phase == FAIL ? nan : e / state.z));
        } else if (d > 0) {
            const double v = e / (1 + w);
            sums[SUM_E] += e;
            sums[SUM_V] += v;
            sums[SUM_EV] += e * v;
            sums[SUM_W] += w;
            sums[SUM_VD] += v * d;
            sums[SUM_ED] += e * d;
            sums[SUM_WW] += w * w;
        }
    }
    const i64 index = get_global_thread_index();
    if (state.phase >= WRITE_PLAN && index < args.summary_len) {
        const double value = index == 0 ? state.value : index == 1 ? state.transport_cost : state.iterations;
        args.error_flags->check_finite(isfinite(args.summary[index] = state.phase == FAIL ? nan : value));
    }
}

KERNEL(step_wdwd, WdwdArgs, 3) {
    const int parity = args.step % 2;
    WdwdState state = args.step > 0 ? args.states[1 - parity] : WdwdState{};
    Sums sums;
    clear_sums(state, sums);
    for (i64 block = threadIdx.x; state.phase <= SEARCH && block < args.previous_block_count; block += BLOCK_THREADS) {
#pragma unroll
        for (int index = 0; index < SUM_COUNT; index++) {
            const double partial = args.partials[((1 - parity) * SUM_COUNT + index) * args.partial_stride + block];
            sums[index] = state.phase == FIND_MINIMUM ? fmax(sums[index], partial) : sums[index] + partial;
        }
    }
    for (bool has_sums = args.step > 0, is_first = true;; has_sums = true, is_first = false) {
        if (has_sums) {
            reduce_sums(state, sums);
            if (!is_first && args.block_count > 1) {
                break;
            }
            advance_state(state, args, sums);
        }
        if (state.phase == DONE) {
            break;
        }
        run_step(state, args, sums);
    }
    if (threadIdx.x == 0 && state.phase <= SEARCH) {
#pragma unroll
        for (int index = 0; index < SUM_COUNT; index++) {
            args.partials[(parity * SUM_COUNT + index) * args.partial_stride + blockIdx.x] = sums[index];
        }
    }
    if (get_global_thread_index() == 0) {
        args.states[parity] = state;
    }
}
