// Kernel truncation (Schmitzer, 2019): skips the column tiles that are negligible for all of a block's 128 rows.
//
// Take the rows' bounding box. At centre + delta, column j's score is at most its tangent u[j] + delta . slope[j], and
// at least that minus excess[j]. Let q = softmax(u). By Jensen's inequality, its probability in any row is at most
//
//     q[j] 2^(sum over k of half_width[k] |slope[j][k] - mean slope[k]| + mean excess),   with means under q.
//
// A tile is skipped if every such bound in it is below truncation_tolerance / column count. The bound also holds if q
// covers only some columns. With s column splits, a block takes every s-th for q, and so scores the centre twice for
// each of its own columns.
#pragma once
#include "sinkhorn/problem.cuh"

// As in src/backend/sinkhorn/problem.rs.
constexpr int MAX_TRUNCATION_DIMENSION = 4;

// Uniform over the block. It is in shared memory, to leave the registers to the pass.
struct TruncationBound {
    T centre[MAX_TRUNCATION_DIMENSION];
    T half_width[MAX_TRUNCATION_DIMENSION];
    T mean_slope[MAX_TRUNCATION_DIMENSION];
    T radius;
    // A column is inactive if its score at the centre plus its slope term is below this.
    T log2_threshold;

    // `slope` and `excess` are in units of the tile: they lack the factor `softmax_scale_log2`.
    struct Tangent {
        T score;
        T slope[MAX_TRUNCATION_DIMENSION];
        T excess;
    };

    DEVICE Tangent compute_tangent(const Problem& problem, const ProblemSide& columns, i64 j) const {
        Tangent tangent = {};
        T tile = 0;
#pragma unroll
        for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
            if (k >= columns.source.cols) {
                continue;
            }
            const T y = global_ref<T>((const T*)columns.source.data + k * pad_to_tile(columns.len()) + j);
            const T difference = centre[k] - y;
            if (problem.pairwise_op == DOT_PRODUCT) {
                tile = fma(centre[k], y, tile);
                tangent.slope[k] = y;
            } else if (problem.pairwise_op == L1) {
                tile += fabs(difference);
                tangent.slope[k] = difference < 0 ? -1 : 1;
                tangent.excess += 2 * fmax(half_width[k] - fabs(difference), T(0));
            } else {
                tile = fma(difference, difference, tile);
                tangent.slope[k] = difference;
            }
        }
        if (problem.pairwise_op == L2) {
            tile = fast_sqrt(tile);
            const T inverse_distance = 1 / fmax(tile, T(1e-18));
#pragma unroll
            for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
                tangent.slope[k] *= inverse_distance;
            }
            tangent.excess = radius * fmin(radius * inverse_distance / 2, T(2));
        }
        tangent.score = fma(tile, T(problem.softmax_scale_log2), global_ref<T>(columns.bias + j));
        return tangent;
    }

    // Computes every field. The whole block must call it.
    DEVICE void initialize(const Problem& problem, const ProblemSide& rows, const ProblemSide& columns, i64 first_row) {
        const ThreadGroup block(BLOCK_THREADS);
        T squared_radius = 0;
#pragma unroll 1
        for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
            const T* coordinates = (const T*)rows.source.data + k * pad_to_tile(rows.len());
            const T x =
                k < rows.source.cols ? global_ref<T>(coordinates + min_of(first_row + threadIdx.x, rows.len() - 1)) : 0;
            const T max_x = block.reduce(x, Max());
            const T min_x = -block.reduce(-x, Max());
            const T midpoint = (min_x + max_x) / 2;
            const T half = fmax(max_x - midpoint, midpoint - min_x);
            squared_radius = fma(half, half, squared_radius);
            if (threadIdx.x == 0) {
                centre[k] = midpoint;
                half_width[k] = half;
                radius = fast_sqrt(squared_radius);
            }
        }
        __syncthreads();

        // An online softmax of the centre's scores, with the weighted sums of the excesses and the slopes.
        T row_max = LOWEST;
        T row_sum = 0;
        T excess_sum = 0;
        T slope_sum[MAX_TRUNCATION_DIMENSION] = {};
        const i64 stride = rows.num_splits;
#pragma unroll 2
        for (i64 j = threadIdx.x * stride; j < columns.len(); j += BLOCK_THREADS * stride) {
            const Tangent tangent = compute_tangent(problem, columns, j);
            const T new_max = fmax(row_max, tangent.score);
            const T rescale = fast_exp2(row_max - new_max);
            const T e = fast_exp2(tangent.score - new_max);
            row_max = new_max;
            row_sum = fma(row_sum, rescale, e);
            excess_sum = fma(excess_sum, rescale, e * tangent.excess);
#pragma unroll
            for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
                slope_sum[k] = fma(slope_sum[k], rescale, e * tangent.slope[k]);
            }
        }
        const T block_max = block.reduce(row_max, Max());
        const T rescale = fast_exp2(row_max - block_max);
        const T block_sum = block.reduce(row_sum * rescale, Sum());
        const T mean_excess = block.reduce(excess_sum * rescale, Sum()) / block_sum;
#pragma unroll
        for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
            const T mean = block.reduce(slope_sum[k] * rescale, Sum()) / block_sum;
            if (threadIdx.x == 0) {
                mean_slope[k] = mean;
            }
        }
        if (threadIdx.x == 0) {
            log2_threshold = block_max + log2(block_sum * problem.truncation_tolerance / columns.len()) -
                             fabs(problem.softmax_scale_log2) * mean_excess;
        }
        __syncthreads();
    }

    // A bit for each of `tile_count <= 32` tiles from `first_tile`, set if a column's bound is active or NaN.
    DEVICE u32 compute_active_mask(const Problem& problem, const ProblemSide& columns, i64 first_tile,
                                   int tile_count) const {
        u32 mask = 0;
        for (int offset = threadIdx.x;
             offset < tile_count * CostTile::BLOCK_N && first_tile * CostTile::BLOCK_N + offset < columns.len();
             offset += BLOCK_THREADS) {
            const Tangent tangent = compute_tangent(problem, columns, first_tile * CostTile::BLOCK_N + offset);
            T slope_term = 0;
#pragma unroll
            for (int k = 0; k < MAX_TRUNCATION_DIMENSION; k++) {
                slope_term = fma(fabs(tangent.slope[k] - mean_slope[k]), half_width[k], slope_term);
            }
            if (!(fma(slope_term, T(fabs(problem.softmax_scale_log2)), tangent.score) < log2_threshold)) {
                mask |= 1u << offset / CostTile::BLOCK_N;
            }
        }
        return ThreadGroup(BLOCK_THREADS).reduce(mask, BitOr());
    }
};

// `CostTile::for_each_tile` over a block tile. With SIMT tiles and `truncation_tolerance > 0`, it skips inactive ones.
template <class Visit>
DEVICE void for_each_active_tile(const Problem& problem, int side_index, const BlockTile& block_tile, Visit visit) {
    const ProblemSide& rows = problem.sides[side_index];
    const ProblemSide& columns = problem.sides[1 - side_index];
    const bool is_truncated = COST_KERNEL == SIMT && problem.truncation_tolerance > 0;
    // `ThreadGroup::reduce` uses the start of shared memory.
    TruncationBound& bound = *(TruncationBound*)((double*)get_shared_memory() + BLOCK_THREADS / 32);
    if (is_truncated) {
        bound.initialize(problem, rows, columns, block_tile.first_row);
    }
    u32 active_mask = 0;
    int tile = 0;
    do {
        int tile_count = block_tile.tile_count;
        if (is_truncated) {
            if (tile % 32 == 0) {
                active_mask = bound.compute_active_mask(problem, columns, block_tile.first_tile + tile,
                                                        min_of(block_tile.tile_count - tile, 32));
            }
            if (active_mask == 0) {
                // Advances to the next group of 32 tiles.
                tile = (tile | 31) + 1;
                continue;
            }
            const int skipped_count = __ffs(active_mask) - 1;
            tile += skipped_count;
            active_mask = active_mask >> skipped_count >> 1;
            // The length of the run of active tiles.
            tile_count = __ffs(~active_mask);
            active_mask >>= tile_count - 1;
        }
        CostTile::for_each_tile(rows.source, columns.source, problem.pairwise_op, block_tile.first_row,
                                block_tile.first_tile + tile, tile_count, visit);
        tile += tile_count;
    } while (COST_KERNEL == SIMT && tile < block_tile.tile_count);
}
