// The device version of src/backend/sinkhorn/marginals.rs. An exact marginal has an infinite rho.
#pragma once
#include "sinkhorn/solver/commands.cuh"

struct Gauge {
    double mass, shift;
};

DEVICE double compute_damping(double rho, double eps) { return 1 + eps / rho; }

struct MarginalTotals {
    double row_total, column_total, row_rho, column_rho;

    DEVICE bool is_balanced() const { return isinf(row_rho) && isinf(column_rho); }
    DEVICE double get_min_rho() const { return fmin(row_rho, column_rho); }

    DEVICE Gauge compute_gauge(const SemiDualStats& stats, double eps) const {
        const double row_value = stats.row_value - (column_total == 1 ? 0 : eps * log(column_total));
        if (is_balanced()) {
            return {row_total, (row_value - stats.column_value) / 2};
        }
        const double row_scale = 1 / (row_rho + eps);
        const double column_scale = 1 / column_rho;
        const double log_mass_ratio =
            log(column_total / row_total) + row_scale * row_value - column_scale * stats.column_value;
        const double shift = log_mass_ratio / (row_scale + column_scale);
        return {row_total * exp(row_scale * (shift - row_value)), shift};
    }

    DEVICE double subtract_total_mismatch(double tol) const {
        const double mismatch = fabs(row_total - column_total) / row_total;
        return is_balanced() && mismatch < tol / 2 ? tol - mismatch : tol;
    }
};
