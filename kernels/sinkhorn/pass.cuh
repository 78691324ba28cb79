// A team's passes over the n x m cost of `get_problem()`. Block tiles are assigned to the team's blocks in turn.
//
// A pass computes log2 of the sum over j of 2^score[i][j] for each row i, by the online softmax (Milakov and
// Gimelshein, 2018) over tiles that stay in registers, as in FlashAttention (Dao et al., 2022). The columns are split
// among blocks so that few rows still occupy the whole team.
//
// ptxas serialises every `wgmma` of a kernel if one is in a function that is not inlined. So these functions are
// inlined, and each should have one call site.
#pragma once
#include "sinkhorn/truncation.cuh"

template <class Visit> DEVICE void for_each_block_tile(const ProblemSide& rows, Visit visit) {
    const u32 block_count = pad_to_tile(rows.len()) / CostTile::BLOCK_M * rows.num_splits;
#pragma unroll 1
    for (u32 block = get_team().rank; block < block_count; block += get_team().size) {
        visit(block);
    }
}

// Calls `visit(vector, r, c)` for the stored copy of each of this thread's runs of four values. Stored tiles are
// [row block][column tile][run][thread], so every access is coalesced. Each side has its own copy.
template <class Visit>
DEVICE void for_each_stored_vector(const T* tiles, i64 first_row, i64 column, i64 column_count, Visit visit) {
    const T* tile = tiles + first_row * pad_to_tile(column_count) + column * CostTile::BLOCK_M + 4 * threadIdx.x;
#pragma unroll
    for (int index = 0; index < CostTile::THREAD_M * CostTile::THREAD_N; index += 4) {
        visit(global_ref<Vec4<T>>(tile + index * BLOCK_THREADS), index / CostTile::THREAD_N,
              index % CostTile::THREAD_N);
    }
}

// `for_each_active_tile`, or with IS_STORED the same values from `stored_tiles`.
template <bool IS_STORED, class Visit>
DEVICE void for_each_cost_tile(const Problem& problem, int side_index, const BlockTile& block_tile, Visit visit) {
    if constexpr (!IS_STORED) {
        for_each_active_tile(problem, side_index, block_tile, visit);
    } else {
        const T* tiles = problem.sides[side_index].stored_tiles;
        const i64 column_count = problem.sides[1 - side_index].len();
#pragma unroll 1
        for (int tile = 0; tile < block_tile.tile_count; tile++) {
            const i64 column = (block_tile.first_tile + tile) * CostTile::BLOCK_N;
            CostTile::Values values;
            for_each_stored_vector(tiles, block_tile.first_row, column, column_count,
                                   [&](Vec4<T> vector, int r, int c) {
#pragma unroll
                                       for (int e = 0; e < 4; e++) {
                                           values[r][c + e] = vector.at[e];
                                       }
                                   });
            visit(values, column);
        }
    }
}

// Computes both sides' tiles once, for all later passes over the selected term. A thread reads only what it has stored.
DEVICE void store_tiles() {
    if constexpr (COST_KERNEL != COST_MATRIX) {
        Problem& problem = get_problem();
#pragma unroll 1
        for (int side_index = 0; side_index < 2; side_index++) {
            const ProblemSide& rows = problem.sides[side_index];
            const ProblemSide& columns = problem.sides[1 - side_index];
            const T* tiles = problem.descriptor.inputs[rows.input].stored_tiles;
            const i64 column_count = columns.len();
            for_each_block_tile(rows, [&](u32 block) {
                const BlockTile block_tile(block, rows.num_splits, column_count);
                auto store_tile = [&](auto& values, i64 column) {
                    for_each_stored_vector(
                        tiles, block_tile.first_row, column, column_count, [&](Vec4<T>& vector, int r, int c) {
                            vector = {{values[r][c], values[r][c + 1], values[r][c + 2], values[r][c + 3]}};
                        });
                };
                CostTile::for_each_tile(rows.source, columns.source, problem.pairwise_op, block_tile.first_row,
                                        block_tile.first_tile, block_tile.tile_count, store_tile);
            });
            run_serially([&] { problem.sides[side_index].stored_tiles = tiles; });
        }
    }
}

// For each row of a block tile, stores row_max = max score and row_sum = sum of e, where e = 2^(score - row_max).
// WITH_SQUARES adds square_sum = sum of terms[j] e^2, for the Hessian's diagonal. Side `side_index` gives the rows.
template <bool WITH_SQUARES, bool IS_STORED>
DEVICE void compute_online_softmax(const Problem& problem, int side_index, u32 block) {
    const ProblemSide& rows = problem.sides[side_index];
    const ProblemSide& columns = problem.sides[1 - side_index];
    const BlockTile block_tile(block, rows.num_splits, columns.len());
    const T softmax_scale_log2 = problem.softmax_scale_log2;
    const T* biases = columns.bias;
    const T* terms = columns.terms;
    T row_max[CostTile::THREAD_M];
    T row_sum[CostTile::THREAD_M] = {};
    T square_sum[CostTile::THREAD_M] = {};
    // Compensated (Kahan) summation of `row_sum` in f32: one block may accumulate 1e6 terms of similar magnitude.
    constexpr bool IS_COMPENSATED = COST_KERNEL == SIMT && IS_F32;
    T compensation[CostTile::THREAD_M] = {};
    // Finite, so that `score - row_max` is not NaN when a score is minus infinity.
#pragma unroll
    for (int r = 0; r < CostTile::THREAD_M; r++) {
        row_max[r] = LOWEST;
    }

    for_each_cost_tile<IS_STORED>(problem, side_index, block_tile, [&](auto& scores, i64 column) {
        const ColumnFragment bias(biases, column);
        const ColumnFragment term(WITH_SQUARES ? terms : biases, column);
#pragma unroll
        for (int r = 0; r < CostTile::THREAD_M; r++) {
            T new_max = row_max[r];
            T tile_sum = -0.0;
            T tile_square_sum = 0;
#pragma unroll
            for (int c = 0; c < CostTile::THREAD_N; c++) {
                scores[r][c] = fma(scores[r][c], softmax_scale_log2, bias[c]);
                new_max = fmax(new_max, scores[r][c]);
            }
#pragma unroll
            for (int c = 0; c < CostTile::THREAD_N; c++) {
                const T e = fast_exp2(scores[r][c] - new_max);
                tile_sum += e;
                tile_square_sum = fma(e * term[c], e, tile_square_sum);
            }
            const T rescale = fast_exp2(row_max[r] - new_max);
            const T previous_sum = row_sum[r];
            if (IS_COMPENSATED)
                tile_sum = fma(compensation[r], rescale, tile_sum);
            row_sum[r] = fma(previous_sum, rescale, tile_sum);
            row_max[r] = new_max;
            if (IS_COMPENSATED)
                compensation[r] = tile_sum + fma(previous_sum, rescale, -row_sum[r]);
            if (WITH_SQUARES)
                square_sum[r] = fma(square_sum[r], rescale * rescale, tile_square_sum);
        }
    });

    // Four adjacent lanes hold each row.
    const ThreadGroup quad(4);
#pragma unroll
    for (int r = 0; r < CostTile::THREAD_M; r++) {
        const T quad_max = quad.reduce(row_max[r], Max());
        const T rescale = fast_exp2(row_max[r] - quad_max);
        const T quad_sum = quad.reduce(row_sum[r] * rescale, Sum());
        const T quad_square_sum = WITH_SQUARES ? quad.reduce(square_sum[r] * rescale * rescale, Sum()) : 0;
        const i64 i = block_tile.first_row + CostTile::get_row(r);
        if (quad.lane == 0 && i < rows.len()) {
            global_ref<Vec4<T>>(rows.partials + block_tile.split * rows.len() +
                                i) = {{quad_max, quad_sum, quad_square_sum}};
        }
    }
}

template <bool WITH_SQUARES, bool IS_STORED> DEVICE void run_pass_blocks(int side_index) {
    const Problem& problem = get_problem();
    for_each_block_tile(problem.sides[side_index], [&](u32 block) {
        compute_online_softmax<WITH_SQUARES, IS_STORED>(problem, side_index, block);
    });
}

// Writes the `partials` of side `side_index`, from the other side's `bias` and `terms`. It ends with a barrier.
template <bool WITH_SQUARES> DEVICE void run_pass(int side_index) {
    if (COST_KERNEL != COST_MATRIX && get_problem().sides[side_index].stored_tiles) {
        run_pass_blocks<WITH_SQUARES, COST_KERNEL != COST_MATRIX>(side_index);
    } else {
        run_pass_blocks<WITH_SQUARES, false>(side_index);
    }
    get_team().synchronize();
}

// The online-softmax state of point i, merged over the splits of a pass.
struct MergedSoftmax {
    T row_max;
    double row_sum, square_sum;

    DEVICE MergedSoftmax(const ProblemSide& side, i64 i) : row_max(LOWEST), row_sum(0), square_sum(0) {
        const i64 split_stride = side.len();
        const Vec4<T>* partials = side.partials + i;
#pragma unroll 4
        for (int split = side.num_splits; split > 0; split--) {
            const Vec4<T> partial = global_ref<Vec4<T>>(partials);
            const T new_max = fmax(row_max, partial.at[0]);
            const T old_rescale = fast_exp2(row_max - new_max);
            const T rescale = fast_exp2(partial.at[0] - new_max);
            row_sum = row_sum * old_rescale + partial.at[1] * rescale;
            square_sum = square_sum * (old_rescale * old_rescale) + partial.at[2] * rescale * rescale;
            row_max = new_max;
            partials += split_stride;
        }
    }

    DEVICE double compute_log2_sum() const { return row_max + log2(row_sum); }
};

// A cost matrix is not scaled, so the square of an entry may overflow T.
template <CostKernelKind> struct MomentAccumulator {
    typedef T Type;
};
template <> struct MomentAccumulator<COST_MATRIX> {
    typedef double Type;
};

// Moments are of c = terms[i] + terms[j] + tile_scale * tile - shift, with the weights
// w = 2^(score + bias[i] + log2_normalizer). Infinite costs are skipped.
struct MomentParams {
    double tile_scale, shift, log2_normalizer;
    // Whether a matrix's finite entries are clamped to MAX_COST in magnitude.
    bool clamps_costs;
};

// The sums of w, w c and w c^2.
struct Moments {
    double mass, first, second;

    DEVICE double get_mean() const { return first / mass; }
    DEVICE double get_variance() const { return fabs(second / mass - get_mean() * get_mean()); }
};

template <bool IS_STORED> DEVICE Moments sum_block_moments(const MomentParams& params) {
    typedef MomentAccumulator<COST_KERNEL>::Type V;
    const Problem& problem = get_problem();
    const ProblemSide& rows = problem.sides[0];
    const ProblemSide& columns = problem.sides[1];
    const T softmax_scale_log2 = problem.softmax_scale_log2;
    const T* biases = columns.bias;
    const T* terms = columns.terms;
    const V tile_scale = params.tile_scale;
    Moments moments = {};
    for_each_block_tile(rows, [&](u32 block) {
        const BlockTile block_tile(block, rows.num_splits, columns.len());
        T row_bias[CostTile::THREAD_M];
        V row_term[CostTile::THREAD_M];
#pragma unroll
        for (int r = 0; r < CostTile::THREAD_M; r++) {
            row_bias[r] = rows.bias[block_tile.first_row + CostTile::get_row(r)] + params.log2_normalizer;
            row_term[r] = rows.terms[block_tile.first_row + CostTile::get_row(r)] - params.shift;
        }
        for_each_cost_tile<IS_STORED>(problem, 0, block_tile, [&](auto& tile, i64 column) {
#pragma unroll
            for (int first_c = 0; first_c < CostTile::THREAD_N; first_c += 4) {
                const Vec4<T> bias = global_ref<Vec4<T>>(biases + column + CostTile::get_column(first_c));
                const Vec4<T> term = global_ref<Vec4<T>>(terms + column + CostTile::get_column(first_c));
                V sums[3] = {};
#pragma unroll
                for (int index = 0; index < 4 * CostTile::THREAD_M; index++) {
                    const int r = index / 4;
                    const int e = index % 4;
                    T value = tile[r][first_c + e];
                    if (COST_KERNEL == COST_MATRIX && value == T(infinity()))
                        continue;
                    if (COST_KERNEL == COST_MATRIX && !IS_F32 && params.clamps_costs && isfinite(value))
                        value = fmax(fmin((double)value, MAX_COST), -MAX_COST);
                    const V w = fast_exp2(fma(value, softmax_scale_log2, bias.at[e]) + row_bias[r]);
                    const V c = fma(V(value), tile_scale, row_term[r] + term.at[e]);
                    sums[0] += w;
                    sums[1] += w * c;
                    sums[2] += w * c * c;
                }
                moments.mass += sums[0];
                moments.first += sums[1];
                moments.second += sums[2];
            }
        });
    });
    return moments;
}

// Reads both sides' `bias` and `terms`, after a barrier.
DEVICE Moments compute_moments(const MomentParams& params) {
    get_team().synchronize();
    Moments moments = COST_KERNEL != COST_MATRIX && get_problem().sides[0].stored_tiles
                          ? sum_block_moments<COST_KERNEL != COST_MATRIX>(params)
                          : sum_block_moments<false>(params);
    __syncthreads();  // The reduction overwrites the tiles' shared memory.
    get_team().reduce(3, moments.mass, moments.first, moments.second);
    return moments;
}
