// A transport problem in a team's shared memory: what the host passes, and what load.cuh derives from it.
//
// C[i][j] = base_cost + offsets[i] + offsets[j] + cost_scale * tile[i][j], where `tile` comes from cost_tile.cuh. With
// softmax_scale_log2 = -cost_scale * log2(e) / eps, a score is softmax_scale_log2 * tile[i][j] + bias[j].
//
// "Input" 0 is the caller's x or rows, and input 1 the caller's y or columns. A term pairs two inputs as its "sides",
// the rows and the columns of the passes: (0, 1), its transpose (1, 0), or (0, 0) and (1, 1) for a divergence.
#pragma once
#include "sinkhorn/cost_tile.cuh"
#include "sinkhorn/points.cuh"

struct ProblemInput {
    // The points; or the cost matrix for input 0, and its transpose for input 1.
    Matrix operand;
    // A column, or null for uniform weights.
    Matrix weights;
    // The host's sum of weights in host memory, or zero. Under a large rho, its last bit affects the potentials' gauge,
    // which must not depend on where the controller runs.
    double host_total;
    // Infinite for an exact marginal.
    double rho;
    // Written on loading. The weights sum to 1.
    double *normalised_weights, *log2_weights;
    // The column splits of a pass with this input as the rows, and input 0 or 1 as the columns.
    i64 num_splits[2];
    // If not null, memory for the tiles against the other input; see `for_each_cost_tile`.
    T* stored_tiles;
};

// The vectors of one side. Each has room for every input that the side can be.
struct PassBuffers {
    // Padded to whole tiles, and written before a pass.
    T *bias, *terms;
    // [num_splits][len], each holding {row_max, row_sum, square_sum} from a pass over this side.
    Vec4<T>* partials;
    double* log_sums;
};

struct ProblemDescriptor {
    ProblemInput inputs[2];
    // Unused for a cost matrix. Under the cosine cost, its points are f64 buffers for the normalised operands.
    PointCloudPair clouds;
    PassBuffers buffers[2];
    i64 pairwise_op, is_cosine, is_ordered;
};

struct WeightSummary {
    // The caller's total.
    double total;
    // The number of positive weights if they are equal, and otherwise zero.
    i64 equal_weight_count;
};

// `squared_norms` is null for a cost matrix, and `offsets` unless tiles are dot products.
struct ProblemSide : PassBuffers {
    // The operand of `CostTile`.
    Matrix source;
    const double *weights, *log2_weights, *squared_norms, *offsets;
    // Null until `store_tiles` has written them.
    const T* stored_tiles;
    i64 input, num_splits;
    // `radius` is the root mean square norm of the centred points.
    double rho, total, radius;

    DEVICE i64 len() const { return source.rows; }
    DEVICE double get_offset(i64 i) const { return offsets ? offsets[i] : 0; }
};

// The first member of the shared state of every kernel that loads a problem.
struct Problem {
    ProblemDescriptor descriptor;
    WeightSummary weights[2];

    // The selected term.
    ProblemSide sides[2];
    double base_cost, cost_scale;
    // Scales the offsets to about 1. Without offsets, it is 1 / cost_scale.
    double term_scale;
    // The largest norm among the centred rows, and the moments of offsets[i] + offsets[j] under the weights.
    double max_row_norm, offset_mean, offset_variance;
    i64 pairwise_op;
    // Whether the packed points are within the range of f32.
    i64 fits_f32;

    // The next pass. It may skip tiles that total at most the fraction `truncation_tolerance` of each row sum.
    double softmax_scale_log2, truncation_tolerance;

    DEVICE bool is_centred() const { return COST_KERNEL != COST_MATRIX && pairwise_op == DOT_PRODUCT; }
    DEVICE i64 get_dimension() const { return COST_KERNEL == COST_MATRIX ? 0 : sides[0].source.cols; }

    // The cost between point i of `row_input` and point j of `column_input`, in f64 by one thread.
    DEVICE double evaluate_cost(int row_input, i64 i, int column_input, i64 j) const {
        if (COST_KERNEL == COST_MATRIX) {
            return descriptor.inputs[row_input].operand.at<double>(i, j);
        }
        const double sum = sum_differences<double>(pairwise_op, descriptor.clouds.sides[row_input].points, i,
                                                   descriptor.clouds.sides[column_input].points, j, 0, 1);
        return pairwise_op == L2 ? sqrt(sum) : sum;
    }
};

DEVICE Problem& get_problem() { return get_shared_state<Problem>(); }
