// out = mask(relu(a b^T + bias + out)) in the format FORMAT, where a is m x k, b is n x k and out is m x n.
//
// As in BLIS (Van Zee and van de Geijn, 2015), a large product packs both operands first. That handles element type,
// strides, rounding and padding once for each element, and leaves the main loop only copies and tensor-core
// instructions. A small product is bound by launch latency, so `matmul_direct` reads the operands in place.
#include "gemm/direct.cuh"
#include "gemm/mainloop_sm90.cuh"

constexpr int ROWS_PER_SUM_BLOCK = 8;

// The first `block_count` blocks of a launch write the row sums of its operand a to `out`.
struct RowSums {
    T* out;
    i64 block_count;
    ErrorFlags* error_flags;
};

// The elements of `x` have the type T. Adjacent lanes have adjacent rows, as a bias gradient's `x` is column-major.
DEVICE void sum_rows(const Matrix& x, const RowSums& row_sums) {
    constexpr int LANE_COUNT = BLOCK_THREADS / ROWS_PER_SUM_BLOCK;
    constexpr int BATCH_SIZE = 64 / sizeof(T);
    const i64 i = (i64)blockIdx.x * ROWS_PER_SUM_BLOCK + threadIdx.x % ROWS_PER_SUM_BLOCK;
    const T* row = (const T*)x.data + i * x.row_stride;
    T sum = 0;
#pragma unroll 1
    for (int k = threadIdx.x / ROWS_PER_SUM_BLOCK; i < x.rows && k < x.cols; k += BATCH_SIZE * LANE_COUNT) {
        T batch_sum = 0;
#pragma unroll
        for (int offset = 0; offset < BATCH_SIZE * LANE_COUNT; offset += LANE_COUNT) {
            batch_sum += k + offset < (int)x.cols ? global_ref<T>(row + (k + offset) * x.col_stride) : 0;
        }
        sum += batch_sum;
    }
    T* lane_sums = (T*)get_shared_memory();
    lane_sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < ROWS_PER_SUM_BLOCK && i < x.rows) {
        double total = 0;
#pragma unroll
        for (int lane = 0; lane < LANE_COUNT; lane++) {
            total += lane_sums[lane * ROWS_PER_SUM_BLOCK + threadIdx.x];
        }
        row_sums.out[i] = total;
        row_sums.error_flags->check_finite(isfinite(T(total)));
    }
}

DEVICE void add_vector(Vec4<T>& sums, const Vec4<T> terms) {
#pragma unroll
    for (int e = 0; e < 4; e++) {
        sums.at[e] += terms.at[e];
    }
}

// The rows of `source` become the rows of the packed operand, by `block_count` blocks.
struct PackOperand {
    Matrix source;
    char* packed;
    i64 block_count;
};

struct PackArgs {
    RowSums row_sums;
    PackOperand operands[2];
};

// Each warp packs one k-tile.
KERNEL(pack_operands, PackArgs, 8) {
    if (blockIdx.x < args.row_sums.block_count) {
        return sum_rows(args.operands[0].source, args.row_sums);
    }
    const i64 block = blockIdx.x - args.row_sums.block_count;
    const bool is_second = block >= args.operands[0].block_count;
    const PackOperand& operand = args.operands[is_second];
    const Matrix x = operand.source;
    const i64 index = 4 * (is_second ? block - args.operands[0].block_count : block) + threadIdx.x / 32;
    auto pack_elements = [&](auto load_element) {
        pack_k_tile<FORMAT>(operand.packed, x.rows, x.cols, index, [&](i64 i, i64 k) {
            Vec4<T> vector;
#pragma unroll
            for (int e = 0; e < 4; e++) {
                vector.at[e] =
                    i < x.rows && k + e < x.cols ? load_element(i * x.row_stride + (k + e) * x.col_stride) : 0;
            }
            return vector;
        });
    };
    const T* data = (const T*)x.data;
    if (x.element_type != (sizeof(T) == 4 ? F32 : F64)) {
        pack_elements([&](i64 offset) { return x.load_offset<T>(offset); });
    } else if (x.col_stride != 1 || (x.row_stride | x.cols) % 4 != 0 || (u64)data % 16 != 0) {
        pack_elements([&](i64 offset) { return global_ref<T>(data + offset); });
    } else {
        pack_k_tile<FORMAT>(operand.packed, x.rows, x.cols, index, [&](i64 i, i64 k) {
            return i < x.rows && k < x.cols ? global_ref<Vec4<T>>(data + i * x.row_stride + k) : Vec4<T>{};
        });
    }
}

// blockIdx.x selects the output tile, in row-major order.
template <class Tile> DEVICE void compute_output_tile(const MatmulArgs& args) {
    const i64 first_k = blockIdx.y * args.split_size;
    const u32 n_block_count = div_ceil(args.b.rows, Tile::BLOCK_N);
    const i64 first_row = (i64)(blockIdx.x / n_block_count) * Tile::BLOCK_M;
    const i64 first_column = (i64)(blockIdx.x % n_block_count) * Tile::BLOCK_N;
    const int k_tile_count = div_ceil(min_of(args.split_size, args.a.cols - first_k), BLOCK_K<FORMAT>);
    auto epilogue = [&](auto& values, i64) {
        constexpr int ROW_VECTORS = Tile::THREAD_N / 4;
        constexpr int BATCH_ROWS = 8 / ROW_VECTORS;
        // Each iteration selects and stores eight vectors. Unrolled, the loop would spill.
#pragma unroll 1
        for (int first_r = 0; first_r < Tile::THREAD_M; first_r += BATCH_ROWS) {
            Vec4<T> sums[8];
            Tile::for_each_element([&](int r, int c) {
                T& sum = sums[r % BATCH_ROWS * ROW_VECTORS + c / 4].at[c % 4];
                sum = r < BATCH_ROWS || r - r % BATCH_ROWS == first_r ? values[r][c] : sum;
            });
            store_sums(args, sums, [&](int v) {
                return VectorPosition{first_row + Tile::get_row(first_r + v / ROW_VECTORS),
                                      first_column + Tile::get_column(v % ROW_VECTORS * 4)};
            });
        }
    };
    Tile::compute_tiles(args.a, args.b, first_row, first_column, 1, first_k / BLOCK_K<FORMAT>, k_tile_count, epilogue);
}

// For f64, and for outputs with too few 128 x 128 tiles to occupy every SM.
KERNEL(matmul_64x64, MatmulArgs, 3) { compute_output_tile<Mainloop<FORMAT, 2, 2, 2, 6>>(args); }

// Has half the L2 and shared-memory traffic per multiply-add of the 64 x 64 tile.
KERNEL(matmul_128x128, MatmulArgs, 2) {
    if constexpr (sizeof(T) == 4) {
        compute_output_tile<LargeMainloop<FORMAT, 2>>(args);
    }
}

// `warps_per_tile` is 1 or 4: the warps of a block have a tile each, or share the steps of one tile.
struct DirectMatmulArgs {
    MatmulArgs matmul;
    RowSums row_sums;
    i64 is_b_packed, warps_per_tile;
};

KERNEL(matmul_direct, DirectMatmulArgs, sizeof(T) == 4 ? 3 : 2) {
    const MatmulArgs& matmul = args.matmul;
    if (blockIdx.x < args.row_sums.block_count) {
        if (blockIdx.y == 0) {
            sum_rows(matmul.a, args.row_sums);
        }
        return;
    }
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const bool is_shared = args.warps_per_tile > 1;
    const u32 block = blockIdx.x - args.row_sums.block_count;
    const u32 tile = is_shared ? block : 4 * block + warp;
    const u32 n_tile_count = div_ceil(matmul.b.rows, DIRECT_TILE);
    const i64 first_row = (i64)(tile / n_tile_count) * DIRECT_TILE;
    const i64 first_column = (i64)(tile % n_tile_count) * DIRECT_TILE;
    if (first_row >= matmul.a.rows) {
        return;
    }
    const i64 first_k = blockIdx.y * matmul.split_size;
    T sums[4][8] = {};
    accumulate_direct_tile(sums, BlockLoader(matmul.a, first_row, false),
                           BlockLoader(matmul.b, first_column, args.is_b_packed),
                           first_k + (is_shared ? warp * DIRECT_STEP : 0),
                           min_of(first_k + matmul.split_size, matmul.a.cols), args.warps_per_tile * DIRECT_STEP);

    // The tiles pass through shared memory, to sum the warps in order and to store whole 128-byte lines. A vector of
    // padding in each row spreads the rows over the banks.
    auto tiles = (Vec4<T>(*)[DIRECT_TILE][DIRECT_TILE / 4 + 1]) get_shared_memory();
#pragma unroll
    for (int v = 0; v < 8; v++) {
        const T* source = &sums[v / 2][v % 2 * 4];
        tiles[warp][lane / 4 * 4 + v / 2][lane % 4 * 2 + v % 2] = {{source[0], source[1], source[2], source[3]}};
    }
    auto store_rows = [&](auto& vectors, int row, int first_warp, int warp_count) {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            const int v = index / warp_count;
            add_vector(vectors[v], tiles[first_warp + index % warp_count][row + 4 * v][lane % 8]);
        }
        store_sums(matmul, vectors,
                   [&](int v) { return VectorPosition{first_row + row + 4 * v, first_column + lane % 8 * 4}; });
    };
    if (is_shared) {
        __syncthreads();
        Vec4<T> vectors[2] = {};
        store_rows(vectors, 8 * warp + lane / 8, 0, 4);
    } else {
        __syncwarp();
        Vec4<T> vectors[8] = {};
        store_rows(vectors, lane / 8, warp, 1);
    }
}

// Each thread sums four columns over the splits, in order, and applies the epilogue.
KERNEL(reduce_splits, MatmulArgs, 6) {
    const i64 vectors_per_row = div_ceil(args.b.rows, 4);
    const i64 index = get_global_thread_index();
    const i64 i = index / vectors_per_row;
    if (i >= args.a.rows) {
        return;
    }
    Vec4<T> sums[1] = {};
#pragma unroll 4
    for (i64 split = 0; split < args.num_splits; split++) {
        add_vector(sums[0], global_ref<Vec4<T>>(args.partials + 4 * (split * args.a.rows * vectors_per_row + index)));
    }
    apply_epilogue(args, sums, [&](int) { return VectorPosition{i, 4 * (index - i * vectors_per_row)}; });
}
