// The results of a solve; src/backend/sinkhorn/record.rs defines the layout.
#pragma once
#include "common/base.cuh"

enum SolveStatus { COMPLETED, ITERATION_LIMIT, STALLED, ROUNDING_LIMIT, INVALID_INPUT, EPS_OUT_OF_RANGE };

struct LossSummary {
    double status, last_term, value;
};

struct TermSummary {
    double value, transport_cost, marginal_error, eps, iterations, needs_f64, min_divergence;
};

// Terms 0, 1 and 2 are xy, xx and yy.
struct Record {
    double* data;
    i64 n, m, term_count;

    DEVICE LossSummary& get_loss() const { return *(LossSummary*)data; }
    DEVICE TermSummary& get_summary(int term) const { return ((TermSummary*)(&get_loss() + 1))[term]; }

    // f for `side` 0 and g for `side` 1, in the caller's orientation.
    DEVICE double* get_potential(int term, int side) const {
        const i64 offset = term == 0 ? 0 : term == 1 ? n + m : 3 * n + m;
        return (double*)&get_summary(term_count) + offset + side * (term == 2 ? m : n);
    }
};
