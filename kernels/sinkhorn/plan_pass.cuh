// The fused pass of a plan product: sums[i][k] = sum over j of 2^(score[i][j] - max[i]) factor[i][j][k], with the
// rows' online softmax (Milakov and Gimelshein, 2018). As in FlashAttention (Dao et al., 2022), each tile of
// probabilities is multiplied while it is in registers, and is never stored.
//
// The tile leaves no registers for the sums, whose width is unbounded. So, as in that paper's Algorithm 1, they are in
// global memory, and each tile rescales and updates them. A thread reads only what it has written, with no barrier.
#pragma once
#include "sinkhorn/plan_job.cuh"
#include "sinkhorn/truncation.cuh"

static_assert(CostTile::THREAD_M == 4 && CostTile::BLOCK_M == BLOCK_THREADS, "each lane of a quad owns one row");

typedef T RowValues[CostTile::THREAD_M];

// A row's maximum is raised only by more than this. Each rescaling then at least halves the sums, so that its rounding
// errors do not compound over the tiles of a row whose scores rise slowly.
constexpr T MAX_LOG2_PROBABILITY = 1;

// The tensor cores' operands in f32 are split as in formats.cuh, but SPLIT_F16 stores the remainder times 2^11, so that
// it underflows no sooner than the rounded value (Ootomo and Yokota, 2022). With the largest operand at 2^14, the
// absolute error is then at most 2^-50 of it.
template <Format F> constexpr float REMAINDER_SCALE = F == SPLIT_F16 ? 2048 : 1;
template <Format F> constexpr float PROBABILITY_SCALE = F == SPLIT_F16 ? 16384 : 1;
// The format that has the exponent range of T. In f32 it takes twice as many `mma`s as POINT_FORMAT.
constexpr Format FULL_RANGE_FORMAT = IS_F32 ? SPLIT_TF32 : PLAIN_F64;
// With SIMT tiles, only a MEAN uses the tensor cores. A second format would add half to that module's compile time.
constexpr bool HAS_F16_PRODUCT = IS_F32 && COST_KERNEL != SIMT;

// Four adjacent lanes hold the same four rows. This is the row of the block tile whose totals this thread keeps.
DEVICE int get_own_row() { return CostTile::get_row(threadIdx.x % 4); }

DEVICE T select_own_row(const RowValues& values) {
    const bool is_odd = threadIdx.x & 1;
    return threadIdx.x & 2 ? (is_odd ? values[3] : values[2]) : (is_odd ? values[1] : values[0]);
}

// The sum over the quad for this thread's own row: a reduce-scatter in three shuffles.
DEVICE T reduce_own_row(const RowValues& values) {
    auto exchange = [](T even, T odd, int lane_offset) {
        const bool is_odd = threadIdx.x & lane_offset;
        return (is_odd ? odd : even) + __shfl_xor_sync(FULL_MASK, is_odd ? even : odd, lane_offset);
    };
    const T lower = exchange(values[0], values[1], 1);
    const T upper = exchange(values[2], values[3], 1);
    return exchange(lower, upper, 2);
}

// The words `hi` and `lo` of one element in SPLIT_TF32, or of two in SPLIT_F16.
template <Format F> DEVICE void split_word(const float* values, float scale, u32& hi, u32& lo) {
    float first = values[0] * scale;
    if constexpr (IS_16_BIT<F>) {
        float second = values[1] * scale;
        hi = encode_element<F>(first) | encode_element<F>(second) << 16;
        first *= REMAINDER_SCALE<F>;
        second *= REMAINDER_SCALE<F>;
        lo = encode_element<F>(first) | encode_element<F>(second) << 16;
    } else {
        // No operand is near overflow. The tensor cores ignore the remainder's low bits.
        hi = (__float_as_uint(first) + 0x1000) & ~0x1fffu;
        lo = __float_as_uint(first - __uint_as_float(hi));
    }
}

// The `mma`s along k for 16 points.
template <Format F> constexpr int MMA_COUNT = 16 / MMA_K<F>;

// One lane's part of the `b` operands: four points of one column. The words for each `mma` are {hi, hi, lo, lo}.
template <Format F> struct ValueFragment {
    Vec4<u32> words[MMA_COUNT<F>];

    DEVICE void encode(const Vec4<float>& values) {
#pragma unroll
        for (int word = 0; word < 2 * MMA_COUNT<F>; word++) {
            u32* out = words[word / 2].at + word % 2;
            split_word<F>(values.at + word * 2 / MMA_COUNT<F>, 1, out[0], out[2]);
        }
    }
};

template <> struct ValueFragment<PLAIN_F64> {
    Vec4<double> values;

    DEVICE void encode(const Vec4<double>& source) { values = source; }
};

// One lane's part of the `a` operands: four columns of two rows. The accumulator layout of the cost tile's `mma` is the
// operand layout of these, so no lane needs another's probabilities.
template <Format F> struct ProbabilityFragment {
    u32 hi[MMA_COUNT<F>][4], lo[MMA_COUNT<F>][4];

    DEVICE void encode(const float* upper, const float* lower) {
#pragma unroll
        for (int word = 0; word < 4 * MMA_COUNT<F>; word++) {
            split_word<F>((word % 2 ? lower : upper) + word / 2 * 2 / MMA_COUNT<F>, PROBABILITY_SCALE<F>,
                          hi[word / 4][word % 4], lo[word / 4][word % 4]);
        }
    }

    // The tensor cores may round towards zero. So the leading product starts from zero and is added outside them, and
    // only the products with a remainder accumulate there, in `corrections`.
    DEVICE void accumulate(Vec4<float>& sums, Vec4<float>& corrections, const ValueFragment<F>& b) const {
        auto multiply = [](Vec4<float>& d, const u32(&a)[4], const u32* b) {
            if constexpr (IS_16_BIT<F>) {
                mma_f16(d.at[0], d.at[1], d.at[2], d.at[3], a, b[0], b[1]);
            } else {
                mma_tf32(d.at[0], d.at[1], d.at[2], d.at[3], a, b[0], b[1]);
            }
        };
        Vec4<float> leading = {};
#pragma unroll
        for (int k = 0; k < MMA_COUNT<F>; k++) {
            multiply(leading, hi[k], b.words[k].at);
            multiply(corrections, lo[k], b.words[k].at);
            multiply(corrections, hi[k], b.words[k].at + 2);
        }
#pragma unroll
        for (int e = 0; e < 4; e++) {
            sums.at[e] += leading.at[e];
        }
    }
};

template <> struct ProbabilityFragment<PLAIN_F64> {
    double rows[2][4];

    DEVICE void encode(const double* upper, const double* lower) {
#pragma unroll
        for (int c = 0; c < 4; c++) {
            rows[0][c] = upper[c];
            rows[1][c] = lower[c];
        }
    }

    DEVICE void accumulate(Vec4<double>& sums, Vec4<double>&, const ValueFragment<PLAIN_F64>& b) const {
#pragma unroll
        for (int c = 0; c < 4; c++) {
            mma_f64(sums.at[0], sums.at[1], rows[0][c], b.values.at[c]);
            mma_f64(sums.at[2], sums.at[3], rows[1][c], b.values.at[c]);
        }
    }
};

// Each product has `accumulate`, which updates a block tile's sums with the tile at `column`. A thread owns GROUP_WIDTH
// sums of each group: `load_sums` reads them, and sum e is at `get_row(e)` and `get_column(e)`.
//
// This one multiplies by VALUE on the tensor cores. Each group's loads are in flight during the previous group's
// `mma`s. The sums have the same layout in every format.
template <Format F> struct TensorCoreProduct {
    static constexpr bool HAS_ALL_FACTORS = false;
    // The steps of 16 columns that are multiplied at once. In TF32 a probability takes two registers, so only two steps
    // fit beside the rest of the tile.
    static constexpr int STEP_COUNT = F == SPLIT_TF32 ? 2 : CostTile::THREAD_N / 4;

    DEVICE static int get_row(int e) { return CostTile::get_row(e / 2); }
    DEVICE static int get_column(int e) { return threadIdx.x % 4 * 2 + e % 2; }

    DEVICE static Vec4<T>* get_sums(i64 block, int group) {
        const PlanState& state = get_plan_state();
        const i64 index = block * state.pass.count_groups() + group;
        return (Vec4<T>*)state.job.buffers.sums + index * 2 * BLOCK_THREADS + threadIdx.x;
    }

    DEVICE static void load_sums(double (&sums)[GROUP_WIDTH], i64 block, int group) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Vec4<T> vector = global_ref<Vec4<T>>(get_sums(block, group) + half * BLOCK_THREADS);
#pragma unroll
            for (int e = 0; e < 4; e++) {
                sums[4 * half + e] = vector.at[e];
            }
        }
    }

    // Adds the products of the steps from `first_step`. A tile's first step also rescales the sums.
    DEVICE static void accumulate_steps(const CostTile::Values& probabilities, const RowValues& rescales, bool is_first,
                                        u32 block, i64 column, int first_step) {
        const PlanState& state = get_plan_state();
        const i64 group_stride = pad_to_tile(get_problem().sides[1].len()) / 16 * 32;
        const auto* values = (const ValueFragment<F>*)state.pass.y + (column / 16 + first_step) * 32 + threadIdx.x % 32;
        Vec4<T>* sums = get_sums(block, 0);
        ValueFragment<F> b[STEP_COUNT];
        ProbabilityFragment<F> a[STEP_COUNT][2];
#pragma unroll
        for (int step = 0; step < STEP_COUNT; step++) {
            const int c = 4 * (first_step + step);
            b[step] = global_ref<ValueFragment<F>>(values + 32 * step);
            a[step][0].encode(&probabilities[0][c], &probabilities[1][c]);
            a[step][1].encode(&probabilities[2][c], &probabilities[3][c]);
        }
#pragma unroll 1
        for (int remaining = state.pass.count_groups(); remaining > 0; remaining--, sums += 2 * BLOCK_THREADS) {
            Vec4<T> previous[2] = {};
            Vec4<T> tile_sums[2] = {};
            Vec4<T> corrections[2] = {};
            if (!is_first || first_step > 0) {
                previous[0] = global_ref<Vec4<T>>(sums);
                previous[1] = global_ref<Vec4<T>>(sums + BLOCK_THREADS);
            }
            values += remaining > 1 ? group_stride : 0;
#pragma unroll
            for (int step = 0; step < STEP_COUNT; step++) {
                a[step][0].accumulate(tile_sums[0], corrections[0], b[step]);
                a[step][1].accumulate(tile_sums[1], corrections[1], b[step]);
                b[step] = global_ref<ValueFragment<F>>(values + 32 * step);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int e = 0; e < 4; e++) {
                    T& sum = tile_sums[half].at[e];
                    sum = IS_F32 ? fma(corrections[half].at[e], T(1 / REMAINDER_SCALE<F>), sum) : sum;
                    sum = fma(previous[half].at[e], first_step == 0 ? rescales[2 * half + e / 2] : T(1), sum);
                }
                global_ref<Vec4<T>>(sums + half * BLOCK_THREADS) = tile_sums[half];
            }
        }
    }

    DEVICE static void accumulate(const CostTile::Values& probabilities, const RowValues& rescales, bool is_first,
                                  u32 block, i64, i64 column) {
#pragma unroll
        for (int first_step = 0; first_step < CostTile::THREAD_N / 4; first_step += STEP_COUNT) {
            accumulate_steps(probabilities, rescales, is_first, block, column, first_step);
        }
    }
};

// Any factor by scalar multiply-adds. Differences are explicit, because sum(p) x - sum(p y) would cancel where close
// points have a large weight, which under the Euclidean cost is unbounded. The sums over tiles are in f64.
struct ScalarProduct {
    static constexpr bool HAS_ALL_FACTORS = true;

    DEVICE static int get_row(int) { return get_own_row(); }
    DEVICE static int get_column(int e) { return e; }

    DEVICE static double* get_sums(i64 block, int group) {
        const PlanState& state = get_plan_state();
        const i64 index = block * state.pass.count_groups() + group;
        return (double*)state.job.buffers.sums + index * GROUP_WIDTH * BLOCK_THREADS + threadIdx.x;
    }

    DEVICE static void load_sums(double (&sums)[GROUP_WIDTH], i64 block, int group) {
        const i64 column_count = get_plan_state().pass.width - (i64)group * GROUP_WIDTH;
#pragma unroll
        for (int e = 0; e < GROUP_WIDTH; e++) {
            sums[e] = e < column_count ? global_ref<double>(get_sums(block, group) + e * BLOCK_THREADS) : 0;
        }
    }

    DEVICE static void accumulate(const CostTile::Values& probabilities, const RowValues& rescales, bool is_first,
                                  u32 block, i64 first_row, i64 column) {
        const PlanPass& pass = get_plan_state().pass;
        const ProblemSide* sides = get_problem().sides;
        const double rescale = select_own_row(rescales);
        auto accumulate_columns = [&](bool reads_x, auto add_term) {
            const i64 x_stride = pad_to_tile(sides[0].len());
            const i64 y_stride = pad_to_tile(sides[1].len());
            const T* x = pass.x + first_row + CostTile::get_row(0);
            const T* y = pass.y;
            double* sum = get_sums(block, 0);
#pragma unroll 1
            for (int remaining = pass.width; remaining > 0; remaining--) {
                const double previous = is_first ? 0 : global_ref<double>(sum);
                const ColumnFragment y_values(y, column);
                RowValues x_values;
                RowValues tile_sums = {};
#pragma unroll
                for (int r = 0; r < CostTile::THREAD_M; r++) {
                    x_values[r] = reads_x ? global_ref<T>(x + (CostTile::get_row(r) - CostTile::get_row(0))) : 0;
                }
                CostTile::for_each_element([&](int r, int c) {
                    tile_sums[r] = add_term(tile_sums[r], probabilities[r][c], x_values[r], y_values[c]);
                });
                global_ref<double>(sum) = fma(previous, rescale, (double)reduce_own_row(tile_sums));
                x += x_stride;
                y += y_stride;
                sum += BLOCK_THREADS;
            }
        };
        if (COST_KERNEL != SIMT || pass.factor == VALUE) {
            accumulate_columns(false, [](T sum, T p, T, T y) { return fma(p, y, sum); });
        } else if (pass.factor == SIGN) {
            accumulate_columns(true, [](T sum, T p, T x, T y) { return x == y ? sum : sum + copysign(p, x - y); });
        } else {
            accumulate_columns(true, [](T sum, T p, T x, T y) { return fma(p, x - y, sum); });
        }
    }
};

// Writes the partials and the sums of every block tile. A barrier must follow. It is inlined, like every function with
// tiles, because ptxas serialises `wgmma` in a function that is called.
template <class Product> DEVICE void run_plan_pass() {
    const Team& team = get_team();
    const Problem& problem = get_problem();
    const PlanState& state = get_plan_state();
    for (u32 block = team.rank; block < count_row_blocks() * state.pass.num_splits; block += team.size) {
        const BlockTile block_tile(block, state.pass.num_splits, problem.sides[1].len());
        // The same in all lanes of a quad. It is finite, so that `score - row_max` is not NaN for a forbidden pair.
        RowValues row_max = {LOWEST, LOWEST, LOWEST, LOWEST};
        double row_sum = 0;
        bool is_first = true;
        for_each_active_tile(problem, 0, block_tile, [&](auto& tile, i64 column) {
            const T softmax_scale_log2 = problem.softmax_scale_log2;
            const ColumnFragment bias(problem.sides[1].bias, column);
            RowValues rescales;
            RowValues tile_sums = {};
            auto exponentiate = [&](auto compute_weight) {
#pragma unroll
                for (int r = 0; r < CostTile::THREAD_M; r++) {
                    T scores[CostTile::THREAD_N];
                    T new_max = row_max[r];
#pragma unroll
                    for (int c = 0; c < CostTile::THREAD_N; c++) {
                        scores[c] = fma(tile[r][c], softmax_scale_log2, bias[c]);
                        new_max = fmax(new_max, scores[c]);
                    }
                    new_max = ThreadGroup(4).reduce(new_max, Max());
                    new_max = new_max - row_max[r] > MAX_LOG2_PROBABILITY ? new_max : row_max[r];
                    rescales[r] = fast_exp2(row_max[r] - new_max);
                    row_max[r] = new_max;
#pragma unroll
                    for (int c = 0; c < CostTile::THREAD_N; c++) {
                        const T probability = fast_exp2(scores[c] - new_max);
                        tile_sums[r] += probability;
                        tile[r][c] = compute_weight(probability, tile[r][c]);
                    }
                }
            };
            if (COST_KERNEL == SIMT && Product::HAS_ALL_FACTORS && state.pass.factor == DIRECTION) {
                exponentiate([](T p, T distance) { return distance > 0 ? p * (1 / distance) : 0; });
            } else {
                exponentiate([](T p, T) { return p; });
            }
            row_sum = fma(row_sum, (double)select_own_row(rescales), (double)reduce_own_row(tile_sums));
            Product::accumulate(tile, rescales, is_first, block, block_tile.first_row, column);
            is_first = false;
        });
        state.job.buffers.partials[(i64)block * CostTile::BLOCK_M + get_own_row()] = {select_own_row(row_max), row_sum};
    }
}
