// The support, the prior and the costs of one tile of a dense conditional softmax, in registers.
//
// A tile has a quarter of the columns of a Sinkhorn pass's, so that two fit in a thread's registers at once: the costs
// of one point set, and the priors or the probabilities from another. Every pass computes a tile by the same
// instructions, so a cost compares equal to its row's minimum at lambda = 0.
//
// With labels, both sides are in the order of their classes. A row's support is then a range of columns.
#pragma once
#include "common/point_extent.cuh"
#include "gemm/mainloop_sm80.cuh"
#include "ops/conditional_softmax.cuh"

constexpr Format POINT_FORMAT = IS_F32 ? SPLIT_F16 : PLAIN_F64;
typedef Mainloop<POINT_FORMAT, 4, IS_F32 ? 2 : 1, 2, 4> Tile;
constexpr int THREAD_M = Tile::THREAD_M;
constexpr int THREAD_N = Tile::THREAD_N;

// A warp recomputes up to this many distances one by one. With more, recomputing its whole tile is faster.
constexpr int MAX_RECOMPUTED_PAIRS = 16;

// Both sides' points. Every array is padded by `pad_to_tile`.
struct PointSet {
    // [dimension][padded point count].
    const T* coordinates[2];
    i64 dimension, pairwise_op;
    double power;
    // Null means zero.
    const T* target_costs;
    // For the tensor cores, the points as k-tiles with a common centre. `extent` is null if they are not used.
    Matrix packed[2];
    const T* squared_norms[2];
    const PointExtent* extent;
};

// Row `index` of the input has the columns `begin..end`, except `excluded`. labels.cu writes it as four words.
struct alignas(16) RowSupport {
    u32 begin, end, excluded, index;
};

struct DenseProblem {
    SoftmaxParams params;
    PointSet sets[3];
    i64 shape[2];
    // log2 of a TARGETS prior.
    const T* log_priors;
    // With labels: each row's support, each column's index in the input, and the first and last + 1 row of the classes
    // in each column tile. Otherwise null.
    const RowSupport* row_supports;
    const u32 *column_order, *row_ranges;

    DEVICE RowSupport get_row_support(i64 i) const {
        if (i >= shape[0]) {
            return {};
        }
        return row_supports ? global_ref<RowSupport>(row_supports + i)
                            : RowSupport{0, (u32)shape[1], params.within ? (u32)i : ~0u, (u32)i};
    }

    DEVICE i64 get_column_index(i64 j) const { return column_order ? column_order[j] : j; }
};

// This thread's elements of a padded vector over the columns. Null gives zeros.
struct ColumnValues {
    Vec4<T> vectors[THREAD_N / 4] = {};

    DEVICE ColumnValues(const T* data, i64 first_column) {
        if (data) {
#pragma unroll
            for (int c = 0; c < THREAD_N; c += 4) {
                vectors[c / 4] = global_ref<Vec4<T>>(data + first_column + Tile::get_column(c));
            }
        }
    }

    DEVICE T operator[](int c) const { return vectors[c / 4].at[c % 4]; }
};

// One coordinate of this thread's rows and columns.
struct Coordinates {
    T x[THREAD_M];
    Vec4<T> y[THREAD_N / 4];

    DEVICE T get_difference(int r, int c) const { return x[r] - y[c / 4].at[c % 4]; }
};

// Loads consecutive coordinates through the L1 cache, with no barrier.
struct CoordinateReader {
    const T *x, *y;
    u32 x_stride, y_stride;

    DEVICE Coordinates load() const {
        Coordinates coordinates;
#pragma unroll
        for (int r = 0; r < THREAD_M; r++) {
            coordinates.x[r] = global_ref<T>(x + (Tile::get_row(r) - Tile::get_row(0)));
        }
#pragma unroll
        for (int c = 0; c < THREAD_N; c += 4) {
            coordinates.y[c / 4] = global_ref<Vec4<T>>(y + (Tile::get_column(c) - Tile::get_column(0)));
        }
        return coordinates;
    }

    DEVICE void advance(u32 count) {
        x += (u64)count * x_stride;
        y += (u64)count * y_stride;
    }
};

// Replaces each element by `function(element, r, c)`. The loop rotates the registers and is not unrolled, which keeps
// the code small for functions such as `pow`.
template <class Function> DEVICE void map_rolled(Tile::Values& values, Function function) {
    constexpr int COUNT = THREAD_M * THREAD_N;
    constexpr int STEP = IS_F32 ? 4 : 1;
#pragma unroll 1
    for (int first = 0; first < COUNT; first += STEP) {
        T results[STEP];
#pragma unroll
        for (int e = 0; e < STEP; e++) {
            results[e] = function(values[0][e], first / THREAD_N, first % THREAD_N + e);
        }
        Tile::for_each_element([&](int r, int c) {
            const int source = r * THREAD_N + c + STEP;
            values[r][c] = source < COUNT ? values[source / THREAD_N][source % THREAD_N] : results[source - COUNT];
        });
    }
}

// The tile at (`first_row`, `first_column`). The whole block must call its methods.
struct PairTile {
    const DenseProblem& problem;
    u32 first_row, first_column;
    // Bit `r * THREAD_N + c` is set if this thread's element (r, c) is in the support, and its prior is not zero.
    u32 mask = 0;

    DEVICE PairTile(const DenseProblem& problem, u32 first_row, u32 first_column)
        : problem(problem), first_row(first_row), first_column(first_column) {
        static_assert(Tile::BLOCK_N == 32 && THREAD_N == 8, "a row of the tile is one word of bits");
        const u32 column = first_column;
        auto mask_columns_before = [&](u32 end) {
            return end <= column ? 0 : end - column >= 32 ? ~0u : (1u << (end - column)) - 1;
        };
        const bool has_diagonal = first_column < first_row + Tile::BLOCK_M && first_row < first_column + Tile::BLOCK_N;
        if (!problem.row_supports && first_row + Tile::BLOCK_M <= problem.shape[0] &&
            first_column + Tile::BLOCK_N <= problem.shape[1] && !(problem.params.within && has_diagonal)) {
            mask = ~0u >> (32 - THREAD_M * THREAD_N);
            return;
        }
#pragma unroll
        for (int r = 0; r < THREAD_M; r++) {
            const RowSupport support = problem.get_row_support(get_row(r));
            const u32 excluded = support.excluded - column < 32 ? 1u << (support.excluded - column) : 0;
            const u32 bits = (mask_columns_before(support.end) & ~mask_columns_before(support.begin) & ~excluded) >>
                             Tile::get_column(0);
            mask |= ((bits & 0xf) | (bits >> 12 & 0xf0)) << r * THREAD_N;
        }
    }

    DEVICE u32 get_row(int r) const { return first_row + Tile::get_row(r); }
    DEVICE u32 get_column(int c) const { return first_column + Tile::get_column(c); }
    DEVICE static u32 get_bit(int r, int c) { return 1u << (r * THREAD_N + c); }
    DEVICE u32 get_row_mask(int r) const { return mask >> r * THREAD_N & 0xff; }

    DEVICE CoordinateReader read_coordinates(const PointSet& set, i64 first_k) const {
        const i64 x_stride = pad_to_tile(problem.shape[0]);
        const i64 y_stride = pad_to_tile(problem.shape[1]);
        return {set.coordinates[0] + first_k * x_stride + get_row(0),
                set.coordinates[1] + first_k * y_stride + get_column(0), (u32)x_stride, (u32)y_stride};
    }

    DEVICE void sum_differences(const PointSet& set, Tile::Values& sums) const {
        CoordinateReader reader = read_coordinates(set, 0);
        auto reduce_coordinates = [&](auto accumulate) {
            Tile::for_each_element([&](int r, int c) { sums[r][c] = 0; });
#pragma unroll 2
            for (int k = set.dimension; k > 0; k--) {
                const Coordinates coordinates = reader.load();
                reader.advance(1);
                Tile::for_each_element(
                    [&](int r, int c) { sums[r][c] = accumulate(sums[r][c], coordinates.get_difference(r, c)); });
            }
        };
        if (set.pairwise_op == L1) {
            reduce_coordinates([](T sum, T difference) { return sum + fabs(difference); });
        } else {
            reduce_coordinates([](T sum, T difference) { return fma(difference, difference, sum); });
        }
    }

    // |x|^2 + |y|^2 - 2 x . y on the tensor cores. Returns the mask of the elements where that cancelled more than four
    // bits, or where f16 resolved too few.
    DEVICE u32 expand_distances(const PointSet& set, Tile::Values& sums) const {
        Tile::compute_tiles(
            set.packed[0], set.packed[1], first_row, first_column, 1, 0, div_ceil(set.dimension, BLOCK_K<POINT_FORMAT>),
            [&](auto& products, i64) { Tile::for_each_element([&](int r, int c) { sums[r][c] = products[r][c]; }); });
        const ColumnValues column_norms(set.squared_norms[1], first_column);
        const T scale = set.extent->scale;
        const T min_resolved = set.dimension;
        u32 inaccurate = 0;
        Tile::for_each_element([&](int r, int c) {
            const T norms = global_ref<T>(set.squared_norms[0] + get_row(r)) + column_norms[c];
            const T scaled = fma(sums[r][c], T(-2), norms);
            inaccurate |= fma(scaled, T(16), -min_resolved) < norms ? get_bit(r, c) : 0;
            sums[r][c] = scaled * scale * scale;
        });
        return inaccurate & mask;
    }

    // Recomputes the squared distances in `inaccurate` from differences, each by the whole warp.
    DEVICE void recompute_distances(const PointSet& set, u32 inaccurate, Tile::Values& sums) const {
        const ThreadGroup warp(32);
        while (const u32 lanes = __ballot_sync(FULL_MASK, inaccurate)) {
            const int element = warp.lane == __ffs(lanes) - 1 ? __ffs(inaccurate) - 1 : -1;
            const u32 offsets = warp.reduce<u32>(
                element < 0 ? 0 : Tile::get_row(element / THREAD_N) << 8 | Tile::get_column(element % THREAD_N),
                BitOr());
            const T* x = set.coordinates[0] + first_row + (offsets >> 8);
            const T* y = set.coordinates[1] + first_column + (offsets & 0xff);
            T sum = 0;
#pragma unroll 4
            for (i64 k = warp.lane; k < set.dimension; k += 32) {
                const T difference = x[k * pad_to_tile(problem.shape[0])] - y[k * pad_to_tile(problem.shape[1])];
                sum = fma(difference, difference, sum);
            }
            sum = warp.reduce(sum, Sum());
            Tile::for_each_element([&](int r, int c) { sums[r][c] = r * THREAD_N + c == element ? sum : sums[r][c]; });
            inaccurate &= element < 0 ? ~0u : inaccurate - 1;
        }
    }

    // The costs without the target costs.
    DEVICE void compute_costs(const PointSet& set, Tile::Values& costs) const {
        bool needs_differences = !set.extent;
        if (set.extent) {
            const u32 inaccurate = expand_distances(set, costs);
            if (__ballot_sync(FULL_MASK, inaccurate)) {
                needs_differences = ThreadGroup(32).reduce(__popc(inaccurate), Sum()) > MAX_RECOMPUTED_PAIRS;
                recompute_distances(set, needs_differences ? 0 : inaccurate, costs);
            }
        }
        if (needs_differences) {
            sum_differences(set, costs);
        }
        if (set.power != 1) {
            const T power = set.power;
            map_rolled(costs, [&](T sum, int, int) { return transform_sum(sum, power); });
        }
    }

    // Sets `log_priors` to log2 q. A prior that is not UNIFORM gives minus infinity outside `mask`.
    // Then calls `visit(set_index, costs)` for each point set from PLAN_POINTS to `last_set_index`.
    template <class Visit> DEVICE void for_each_point_set(int last_set_index, Tile::Values& log_priors, Visit visit) {
        const SoftmaxParams& params = problem.params;
        const ColumnValues target_priors(problem.log_priors, first_column);
        Tile::for_each_element([&](int r, int c) { log_priors[r][c] = target_priors[c]; });
        if (params.prior_kind == PAIRS) {
            map_rolled(log_priors, [&](T, int r, int c) {
                return mask & get_bit(r, c)
                           ? load_log_prior(params.prior, problem.get_row_support(get_row(r)).index,
                                            problem.get_column_index(get_column(c)), params.error_flags)
                           : 0;
            });
        }
#pragma unroll 1
        for (int set_index = params.prior_kind == STUDENT_T ? PRIOR_POINTS : PLAN_POINTS; set_index <= last_set_index;
             set_index++) {
            if (set_index == PLAN_POINTS && params.prior_kind != UNIFORM) {
                Tile::for_each_element([&](int r, int c) {
                    log_priors[r][c] = mask & get_bit(r, c) ? log_priors[r][c] : -T(infinity());
                    mask &= log_priors[r][c] >= -HIGHEST ? ~0u : ~get_bit(r, c);
                });
            }
            Tile::Values costs;
            compute_costs(problem.sets[set_index], costs);
            if (set_index == PRIOR_POINTS) {
                map_rolled(costs, [](T cost, int, int) { return compute_log_student_t(cost); });
                Tile::for_each_element([&](int r, int c) { log_priors[r][c] = costs[r][c]; });
            } else {
                visit(set_index, costs);
            }
        }
    }
};
