// The device version of src/backend/sinkhorn/lbfgs.rs, which explains it. One thread runs it.
#pragma once
#include "sinkhorn/solver/commands.cuh"

constexpr double OVER_RELAXATION = 1.7;
constexpr double MIN_SLOPE_DECREASE = 1e-6;

struct CurvaturePair {
    double *s, *y;
    double inverse_s_dot_y, s_dot_later_y[HISTORY_LEN], s_dot_gradient, alpha, coefficient;
};

struct Lbfgs {
    static constexpr int VECTOR_COUNT = 2 * HISTORY_LEN + 1;

    // A ring buffer, whose oldest pair is at `first`.
    CurvaturePair pairs[HISTORY_LEN];
    int first, len;
    double* direction;

    DEVICE void initialize(double* vectors, i64 vector_len) {
        first = len = 0;
        direction = vectors;
        for (int index = 0; index < HISTORY_LEN; index++) {
            pairs[index].s = vectors + (1 + 2 * index) * vector_len;
            pairs[index].y = pairs[index].s + vector_len;
        }
    }

    DEVICE CurvaturePair& get_pair(int index) {
        return pairs[first + index - (first + index < HISTORY_LEN ? 0 : HISTORY_LEN)];
    }

    DEVICE void request_projections(double* gradient, CommandList& list) {
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            list.request_dot(get_pair(index).s, gradient, FIRST_HISTORY_PRODUCT + index);
        }
    }

    DEVICE void update_projections(const double* projections) {
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            get_pair(index).s_dot_gradient = projections[index];
        }
    }

    DEVICE void push_pair(double step_length, const double* old_gradient, const double* new_gradient, double old_slope,
                          double new_slope, const double* projections, CommandList& list) {
        const double slope_decrease = old_slope - new_slope;
        if (!(slope_decrease > MIN_SLOPE_DECREASE * old_slope)) {
            return update_projections(projections);
        }
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            CurvaturePair& pair = get_pair(index);
            pair.s_dot_later_y[len - 1 - index] = pair.s_dot_gradient - projections[index];
            pair.s_dot_gradient = projections[index];
        }
        if (len == HISTORY_LEN) {
            first = first + 1 == HISTORY_LEN ? 0 : first + 1;
        } else {
            len++;
        }
        CurvaturePair& pair = get_pair(len - 1);
        pair.inverse_s_dot_y = 1 / (step_length * slope_decrease);
        pair.s_dot_gradient = step_length * new_slope;
        list.assign_scaled(pair.s, step_length, direction);
        list.assign_scaled(pair.y, 1, old_gradient);
        list.add_scaled(pair.y, -1, new_gradient);
    }

    DEVICE void run_first_loop(const double* gradient, const double* preconditioner, CommandList& list) {
        list.assign_scaled(direction, 1, gradient);
#pragma unroll 1
        for (int index = len - 1; index >= 0; index--) {
            CurvaturePair& pair = get_pair(index);
            double correction = 0;
            for (int later = index + 1; later < len; later++) {
                correction += get_pair(later).alpha * pair.s_dot_later_y[later - index - 1];
            }
            pair.alpha = (pair.s_dot_gradient - correction) * pair.inverse_s_dot_y;
            list.add_scaled(direction, -pair.alpha, pair.y);
        }
        list.push(MULTIPLY, direction, preconditioner);
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            list.request_dot(get_pair(index).y, direction, FIRST_HISTORY_PRODUCT + index);
        }
    }

    DEVICE void run_second_loop(const double* products, CommandList& list) {
#pragma unroll 1
        for (int index = 0; index < len; index++) {
            CurvaturePair& pair = get_pair(index);
            double correction = 0;
            for (int earlier = 0; earlier < index; earlier++) {
                correction += get_pair(earlier).coefficient * get_pair(earlier).s_dot_later_y[index - earlier - 1];
            }
            pair.coefficient = pair.alpha - (OVER_RELAXATION * products[index] + correction) * pair.inverse_s_dot_y;
            list.push(AXPBY, direction, pair.s, pair.coefficient, index == 0 ? OVER_RELAXATION : 1);
        }
    }
};
