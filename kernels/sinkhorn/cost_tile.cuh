// Tiles of a pairwise operation or a cost matrix in the type T, computed by the method COST_KERNEL.
//
// A block has 128 rows and iterates over tiles of columns. Each row belongs to one warp, so row reductions need no
// shared memory: the partition of FlashAttention's row statistics (Dao et al., 2022).
//
// `CostTile::for_each_tile(x, y, pairwise_op, first_row, first_tile, tile_count, visit)` calls `visit(values, column)`
// with each tile and its first column. Out-of-range elements are zero-padded points or copies of an edge element.
#pragma once
#include "gemm/mainloop_sm90.cuh"

enum CostKernelKind { TENSOR_CORE, SIMT, COST_MATRIX };

constexpr bool IS_F32 = sizeof(T) == 4;
constexpr T LOWEST = IS_F32 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
constexpr Format POINT_FORMAT = IS_F32 ? SPLIT_F16 : PLAIN_F64;

// The shared memory of `for_each_tile` on the architecture SM.
template <CostKernelKind KIND, class V, int SM> struct CostTileMemory {
    static constexpr int RING_BYTES = sizeof(V) == 4 ? LARGE_TILE_BYTES<SM> : 40 * 1024;
    // A SIMT pass has a block reduction, followed by a `TruncationBound`.
    static constexpr int BYTES = KIND == TENSOR_CORE ? RING_BYTES : KIND == SIMT ? 256 : 0;
};

template <CostKernelKind KIND> constexpr int COST_TILE_BYTES = CostTileMemory<KIND, T, ARCHITECTURE>::BYTES;

template <CostKernelKind> struct CostKernel;

// ptxas serialises all of a kernel's `wgmma`s if one is in a function that is not inlined. So only a module that
// inlines every `for_each_tile` into its kernels defines INLINES_COST_TILES, and the others use `mma`.
#ifdef INLINES_COST_TILES
template <class V> struct PointMainloop : LargeMainloop<SPLIT_F16, 4> {};
#else
template <class V> struct PointMainloop : LargeMmaMainloop<SPLIT_F16, 4> {};
#endif
template <> struct PointMainloop<double> : Mainloop<PLAIN_F64, 4, 2, 2, 4> {};

// Dot products of centred points. They are scaled to f16's range, where the tensor cores are twice as fast as in TF32.
template <> struct CostKernel<TENSOR_CORE> : PointMainloop<T> {
    static constexpr int MIN_BLOCKS_PER_SM = 2;
    static constexpr int SHARED_BYTES = COST_TILE_BYTES<TENSOR_CORE>;
    static_assert(RING_BYTES <= SHARED_BYTES, "the main loop must fit in the shared memory that the host reserves");

    template <class Visit>
    DEVICE static void for_each_tile(Matrix x, Matrix y, int, i64 first_row, i64 first_tile, int tile_count,
                                     Visit visit) {
        compute_tiles(x, y, first_row, first_tile * BLOCK_N, tile_count, 0, div_ceil(x.cols, BLOCK_K<POINT_FORMAT>),
                      visit);
    }
};

// Any pairwise operation by scalar multiply-adds, on points stored as [dimension][padded point count]. Loads go
// through the L1 cache with no barrier, so one warp's multiply-adds overlap another's exponentials.
template <> struct CostKernel<SIMT> : TileLayout<T, 4, 2, IS_F32 ? 4 : 2> {
    static constexpr int SHARED_BYTES = COST_TILE_BYTES<SIMT>;
    static constexpr int MIN_BLOCKS_PER_SM = IS_F32 ? 3 : 2;

    template <class Accumulate>
    DEVICE static void reduce_coordinates(Values& values, const T* x, i64 x_stride, const T* y, i64 y_stride,
                                          int dimension, Accumulate accumulate) {
        auto add_coordinate = [&](bool is_first) {
            T x_values[THREAD_M];
            Vec4<T> y_values[THREAD_N / 4];
#pragma unroll
            for (int r = 0; r < THREAD_M; r++)
                x_values[r] = global_ref<T>(x + (get_row(r) - get_row(0)));
#pragma unroll
            for (int c = 0; c < THREAD_N; c += 4)
                y_values[c / 4] = global_ref<Vec4<T>>(y + (get_column(c) - get_column(0)));
            for_each_element([&](int r, int c) {
                values[r][c] = accumulate(is_first ? T(-0.0) : values[r][c], x_values[r], y_values[c / 4].at[c % 4]);
            });
            x += x_stride;
            y += y_stride;
        };
        add_coordinate(true);
#pragma unroll 1
        for (int k = 1; k < dimension; k++) {
            add_coordinate(false);
        }
    }

    template <class Visit>
    DEVICE static void for_each_tile(Matrix x, Matrix y, int pairwise_op, i64 first_row, i64 first_tile, int tile_count,
                                     Visit visit) {
        const T* x_data = (const T*)x.data + first_row + get_row(0);
        const T* y_data = (const T*)y.data + get_column(0);
        for (i64 column = first_tile * BLOCK_N; tile_count > 0; column += BLOCK_N) {
            Values values;
            auto compute_values = [&](auto accumulate) {
                reduce_coordinates(values, x_data, pad_to_tile(x.rows), y_data + column, pad_to_tile(y.rows), x.cols,
                                   accumulate);
            };
            if (pairwise_op == DOT_PRODUCT) {
                compute_values([](T sum, T a, T b) { return fma(a, b, sum); });
            } else if (pairwise_op == L1) {
                compute_values([](T sum, T a, T b) { return sum + fabs(a - b); });
            } else {
                compute_values([](T sum, T a, T b) { return fma(a - b, a - b, sum); });
                if (pairwise_op == L2) {
                    for_each_element([&](int r, int c) { values[r][c] = fast_sqrt(values[r][c]); });
                }
            }
            visit(values, column);
            tile_count--;
        }
    }
};

// The entries of `x`. Indices are clamped rather than tested, so all of a thread's loads are in flight at once.
template <> struct CostKernel<COST_MATRIX> : TileLayout<T, 4, 2, 2> {
    static constexpr int SHARED_BYTES = COST_TILE_BYTES<COST_MATRIX>;
    static constexpr int MIN_BLOCKS_PER_SM = IS_F32 ? 3 : 2;

    template <class Visit>
    DEVICE static void for_each_tile(Matrix x, Matrix, int, i64 first_row, i64 first_tile, int tile_count,
                                     Visit visit) {
        for (i64 column = first_tile * BLOCK_N; tile_count > 0; column += BLOCK_N) {
            Values values;
            auto load_values = [&](auto* data) {
                for_each_element([&](int r, int c) {
                    values[r][c] = data[min_of(first_row + get_row(r), x.rows - 1) * x.row_stride +
                                        min_of(column + get_column(c), x.cols - 1) * x.col_stride];
                });
            };
            if (IS_F32 || x.element_type == F32) {
                load_values(&global_ref<float>(x.data));
            } else {
                load_values(&global_ref<double>(x.data));
            }
            visit(values, column);
            tile_count--;
        }
    }
};

typedef CostKernel<COST_KERNEL> CostTile;

// One block's work in a pass: BLOCK_M rows by one split of the columns. Consecutive blocks have the same rows, so the
// points that concurrent blocks read fit in the L2 cache.
struct BlockTile {
    i64 first_row, first_tile;
    int split, tile_count;

    // `num_splits` is at most the number of column tiles, so no split is empty.
    DEVICE BlockTile(u32 block, u32 num_splits, i64 column_count)
        : first_row((i64)(block / num_splits) * CostTile::BLOCK_M), split(block % num_splits) {
        const i64 total_tiles = div_ceil(column_count, CostTile::BLOCK_N);
        first_tile = total_tiles * split / num_splits;
        tile_count = total_tiles * (split + 1) / num_splits - first_tile;
    }
};

// This thread's elements of a vector over the columns, for the tile that starts at `column`.
struct ColumnFragment {
    Vec4<T> vectors[CostTile::THREAD_N / 4];

    DEVICE ColumnFragment(const T* data, i64 column) {
#pragma unroll
        for (int c = 0; c < CostTile::THREAD_N; c += 4) {
            vectors[c / 4] = global_ref<Vec4<T>>(data + column + CostTile::get_column(c));
        }
    }

    DEVICE T operator[](int c) const { return vectors[c / 4].at[c % 4]; }
};
