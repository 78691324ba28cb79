// The commands of src/backend/sinkhorn/commands.rs and their results, with addresses in place of vector indices.
#pragma once
#include "common/base.cuh"

constexpr int HISTORY_LEN = 6;
// The longest list is an accepted step followed by the first loop of L-BFGS.
constexpr int MAX_COMMANDS = 2 * HISTORY_LEN + 8;

enum Opcode {
    AXPBY,
    MULTIPLY,
    ADD_SCALAR,
    DOT,
    MAX_ABS,
    INITIALIZE_POTENTIAL,
    EVALUATE_SEMI_DUAL,
    COMPUTE_COST_STATISTICS,
    COMPUTE_TRANSPORT_COST,
    STORE_TILES
};

// The indices of `CommandResults::scalars`.
enum ScalarIndex { SLOPE, DIRECTION_NORM, FIRST_HISTORY_PRODUCT };

// DOT and MAX_ABS reduce to `scalar_index`, and ADD_SCALAR adds `alpha`. MAX_ABS reads `y`.
struct Command {
    i64 opcode, scalar_index;
    double* y;
    const double* x;
    double alpha, beta;
};

// A null `preconditioner` requests no update. Every evaluation is certified.
struct SemiDualRequest {
    double *potential, *gradient, *preconditioner, *direct_update;
    double eps, accuracy, negligible_mass;
    i64 curvature, use_f64, unscaled_rows;
};

// It has at most one evaluation, whose arguments are `request`.
struct CommandList {
    Command commands[MAX_COMMANDS];
    i64 len;
    SemiDualRequest request;

    DEVICE void push(Opcode opcode, double* y = nullptr, const double* x = nullptr, double alpha = 0, double beta = 0,
                     int scalar_index = 0) {
        commands[len++] = {opcode, scalar_index, y, x, alpha, beta};
    }
    DEVICE void assign_scaled(double* y, double alpha, const double* x) { push(AXPBY, y, x, alpha, 0); }
    DEVICE void add_scaled(double* y, double alpha, const double* x) { push(AXPBY, y, x, alpha, 1); }
    DEVICE void request_dot(double* x, double* y, int scalar_index) { push(DOT, y, x, 0, 0, scalar_index); }
};

struct CostStatistics {
    double mean, deviation, interaction;
};

struct SemiDualStats {
    double row_value, column_value, error, truncation, rounding;
    i64 is_f64;
};

struct CommandResults {
    double scalars[FIRST_HISTORY_PRODUCT + HISTORY_LEN];
    CostStatistics cost_statistics;
    SemiDualStats stats;
    double transport_cost;
};
