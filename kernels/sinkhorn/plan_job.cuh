// The descriptor of one problem's plan reductions, and a team's state while it runs them.
#pragma once
#include "sinkhorn/problem.cuh"
#include "sinkhorn/record.cuh"

// LOSS_GRADIENTS writes every requested gradient of a record's value. The others are the reductions of
// src/backend/sinkhorn/plan.rs: they have input 0 as the rows, and write `geometry_outputs[0]`.
enum PlanReductionKind { LOSS_GRADIENTS, SOFTMINS, ENTRIES, MEAN, GRADIENT };

// A product's columns are processed in groups of this many, the width of one `mma`.
constexpr int GROUP_WIDTH = 8;

// One row's online softmax over one column split. `merge_rows` turns `sum` into the split's factor in the row's mean.
struct RowPartial {
    double max, sum;
};

struct PlanStatus {
    // 1 if the f32 module has left the job to the f64 module, and otherwise 0.
    double needs_f64;
    double softmax_scale_log2;
};

struct PlanBuffers {
    // [block tile][BLOCK_M].
    RowPartial* partials;
    // [block tile][group][BLOCK_M * GROUP_WIDTH], in the order of the threads that own them.
    void* sums;
    // The operands of the product; see `PlanPass`.
    T* packed;
    // For MEAN: the bits of each column's largest magnitude, as a double.
    u64* column_maxima;
    // For a divergence or the cosine cost: the gradient in one input, summed over the passes so far.
    double* totals;
};

// A selected term whose column biases are written.
struct LoadedTerm {
    Problem problem;
    double eps, gauge;
};

struct PlanJob {
    PlanBuffers buffers;
    i64 kind;
    Record record;
    // One element, or null for 1.
    Matrix grad_output;
    // Null if not requested.
    OutputBuffer geometry_outputs[2], weight_outputs[2];
    // If not null: each pass's softmins, at the offset of its rows' potential among the record's potentials.
    double* softmins;
    i64 softmin_count;
    PlanStatus* status;
    // The column splits of a pass, at 2 * row input + column input.
    i64 num_splits[4];
    i64 uses_tensor_cores;
    // For MEAN.
    Matrix values;
    double range_bits;
    // For ENTRIES: the rows to write. Unless `first_row` is 0, an earlier launch has normalised them.
    i64 first_row, row_count;
    // If not null, the term is saved here. If `is_loaded`, it is restored instead of being loaded.
    LoadedTerm* saved_term;
    i64 is_loaded;
};

// What a pass multiplies the probability of row i and column j by.
enum PlanFactor {
    VALUE,       // y[j][k]
    DIFFERENCE,  // x[i][k] - y[j][k]
    SIGN,        // The sign of that.
    DIRECTION    // That divided by the tile, which is the distance; or zero where it is zero.
};

struct PlanPass {
    // For scalar multiply-adds, both are [width][padded point count]. For the tensor cores, `y` is
    // [group][padded point count / 16][lane], where lane l has points 4 (l % 4) to 4 (l % 4) + 3 of column l / 4.
    const T *x, *y;
    // The factor from a mean of packed operands to the result.
    double scale;
    i64 width;
    int factor, num_splits;
    // Whether `y` is packed for the tensor cores in SPLIT_F16, rather than in FULL_RANGE_FORMAT.
    bool is_f16;

    DEVICE int count_groups() const { return div_ceil(width, GROUP_WIDTH); }
};

struct PlanState {
    LoadedTerm term;
    PlanJob job;
    PlanPass pass;
    ErrorFlags* error_flags;
    // The kernel's loop counters. A pass leaves no registers for them.
    int descriptor_index, step_index;
};

DEVICE PlanState& get_plan_state() { return get_shared_state<PlanState>(); }

DEVICE i64 count_row_blocks() { return div_ceil(get_problem().sides[0].len(), CostTile::BLOCK_M); }
