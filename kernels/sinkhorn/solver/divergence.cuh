// The device version of `DivergenceTerms` in src/transport/divergence.rs, which explains it: the order in which the
// terms xy, xx and yy are solved, and solved further until each resolves the divergence. One thread runs it.
#pragma once
#include "sinkhorn/record.cuh"

constexpr double MAX_PERTURBATION = 1e-4;

struct DivergenceTerms {
    TermSummary summaries[3];
    // The estimate at the start of the current round.
    double value;
    // A bit for each term that the round has yet to solve.
    u32 pending_mask;
    bool is_refining, is_perturbation;

    // Starts the next round, which is empty if every term resolves the divergence.
    DEVICE void start_round(double row_total, double column_total, bool has_equal_penalties) {
        const double eps = summaries[0].eps;
        value = summaries[0].value - (summaries[1].value / 2 + summaries[2].value / 2) +
                eps / 2 * ((row_total - column_total) * (row_total - column_total));
        is_refining = true;
        is_perturbation = has_equal_penalties && value < MAX_PERTURBATION * eps * row_total;
        for (int term = 0; term < 3; term++) {
            pending_mask |= u32(summaries[term].min_divergence > fabs(value)) << term;
        }
        // A perturbation starts from the other two terms, so it waits for them.
        if (is_perturbation && pending_mask > 1) {
            pending_mask &= ~1u;
        }
    }
};
