// The tensor-core main loop: tile[i][j] = sum over k of a[i][k] b[j][k], for packed operands (see formats.cuh).
//
// k-tiles stream through a ring buffer of `cp.async` stages, so the copies of later k-tiles overlap the `mma`s.
#pragma once
#include "common/matrix.cuh"
#include "gemm/formats.cuh"

// The partition of a BLOCK_M x BLOCK_N tile among four warps, of which `WARPS_M` lie along the rows. Each warp has
// 16 M rows by 16 N columns. A thread's `values[r][c]` is the element in row `get_row(r)` and column `get_column(c)`.
template <class V, int WARPS_M, int M, int N> struct TileLayout {
    static constexpr int BLOCK_M = 16 * M * WARPS_M;
    static constexpr int BLOCK_N = 16 * N * (4 / WARPS_M);
    static constexpr int THREAD_M = 2 * M;
    static constexpr int THREAD_N = 4 * N;
    typedef V Values[THREAD_M][THREAD_N];

    DEVICE static int get_warp_row() { return threadIdx.x / 32 % WARPS_M * 16 * M; }
    DEVICE static int get_warp_column() { return WARPS_M == 4 ? 0 : threadIdx.x / 32 / WARPS_M * 16 * N; }
    DEVICE static int get_row(int r) {
        return get_warp_row() + permute_row(threadIdx.x % 32 / 4) + r / 2 * 16 + r % 2 * 2;
    }
    DEVICE static int get_column(int c) { return get_warp_column() + threadIdx.x % 4 * 4 + c / 4 * 16 + c % 4; }

    template <class Visit> DEVICE static void for_each_element(Visit visit) {
#pragma unroll
        for (int r = 0; r < THREAD_M; r++) {
#pragma unroll
            for (int c = 0; c < THREAD_N; c++) {
                visit(r, c);
            }
        }
    }
};

// d += a b, for one fragment of a and the 8 columns in `half` (0 or 1) of one fragment of b.
template <Format F, class V>
DEVICE void mma(V& d0, V& d1, V& d2, V& d3, const u32 (&a)[4], const u32 (&b)[4], int half) {
    const u32 b0 = b[2 * half];
    const u32 b1 = b[2 * half + 1];
    if constexpr (F == PLAIN_F64) {
        mma_f64(d0, d1, join_words(a[0], a[2]), join_words(b0, b1));
        mma_f64(d2, d3, join_words(a[1], a[3]), join_words(b0, b1));
    } else if constexpr (F == PLAIN_BF16) {
        mma_bf16(d0, d1, d2, d3, a, b0, b1);
    } else if constexpr (IS_16_BIT<F>) {
        mma_f16(d0, d1, d2, d3, a, b0, b1);
    } else {
        mma_tf32(d0, d1, d2, d3, a, b0, b1);
    }
}

// Requires RING_BYTES of shared memory.
template <Format F, int WARPS_M, int M, int N, int NUM_STAGES>
struct Mainloop : TileLayout<typename Accumulator<F>::Type, WARPS_M, M, N> {
    typedef typename Accumulator<F>::Type V;
    typedef TileLayout<V, WARPS_M, M, N> Layout;
    static constexpr int A_BYTES = Layout::BLOCK_M / 16 * K_TILE_BYTES;
    static constexpr int B_BYTES = Layout::BLOCK_N / 16 * K_TILE_BYTES;
    static constexpr int STAGE_BYTES = A_BYTES + B_BYTES;
    static constexpr int RING_BYTES = NUM_STAGES * STAGE_BYTES;

    // Computes `tile_count` adjacent tiles from (`first_row`, `first_column`), each over `k_tile_count` k-tiles from
    // `first_k_tile`. Calls `epilogue(values, column)` for each tile, while the next tile's copies are in flight.
    template <class Epilogue>
    DEVICE static void compute_tiles(const Matrix& a, const Matrix& b, i64 first_row, i64 first_column, int tile_count,
                                     i64 first_k_tile, int k_tile_count, Epilogue epilogue) {
        const i64 a_k_stride = pad_to_tile(a.rows) / 16 * K_TILE_BYTES;
        const i64 b_k_stride = pad_to_tile(b.rows) / 16 * K_TILE_BYTES;
        const char* a_source =
            (const char*)a.data + first_k_tile * a_k_stride + first_row / 16 * K_TILE_BYTES + 16 * threadIdx.x;
        const char* b_source =
            (const char*)b.data + first_k_tile * b_k_stride + first_column / 16 * K_TILE_BYTES + 16 * threadIdx.x;
        const u32 ring_address = get_shared_address();
        int remaining_tiles = tile_count;
        int remaining_k_tiles = k_tile_count;
        auto prefetch_stage = [&](u32 stage_offset) {
            if (remaining_tiles > 0) {
                const u32 destination = ring_address + stage_offset + 16 * threadIdx.x;
#pragma unroll
                for (int offset = 0; offset < A_BYTES; offset += 16 * BLOCK_THREADS)
                    copy_async(destination + offset, a_source + offset);
#pragma unroll
                for (int offset = 0; offset < B_BYTES; offset += 16 * BLOCK_THREADS)
                    copy_async(destination + A_BYTES + offset, b_source + offset);
                a_source += a_k_stride;
                b_source += b_k_stride;
                if (--remaining_k_tiles == 0) {
                    a_source -= k_tile_count * a_k_stride;
                    b_source += B_BYTES - k_tile_count * b_k_stride;
                    remaining_k_tiles = k_tile_count;
                    remaining_tiles--;
                }
            }
            commit_copies();
        };

#pragma unroll
        for (u32 offset = 0; offset < (NUM_STAGES - 1) * STAGE_BYTES; offset += STAGE_BYTES) {
            prefetch_stage(offset);
        }
        u32 stage_offset = 0;
        for (int tile = 0; tile < tile_count; tile++) {
            typename Layout::Values values = {};
            int k_tile = k_tile_count;
#pragma unroll 1
            do {
                wait_copies<NUM_STAGES - 2>();
                __syncthreads();  // This stage is complete, and no warp still reads the previous one.
                prefetch_stage((stage_offset ? stage_offset : RING_BYTES) - STAGE_BYTES);
                accumulate_stage(values, ring_address + stage_offset);
                stage_offset = stage_offset + STAGE_BYTES == RING_BYTES ? 0 : stage_offset + STAGE_BYTES;
            } while (--k_tile > 0);
            epilogue(values, first_column + (i64)tile * Layout::BLOCK_N);
        }
        __syncthreads();  // The caller may now reuse the shared memory.
    }

    DEVICE static void accumulate_stage(typename Layout::Values& values, u32 stage_address) {
        const u32 lane = threadIdx.x % 32;
        const u32 a_address = stage_address + Layout::get_warp_row() / 16 * K_TILE_BYTES + 16 * lane;
        // The b operand needs a fragment's four 8 x 8 matrices in the order 0, 2, 1, 3.
        const u32 b_address = stage_address + A_BYTES + Layout::get_warp_column() / 16 * K_TILE_BYTES +
                              16 * (lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16);
        u32 a[2][M][4];
#pragma unroll
        for (int m = 0; m < M; m++) {
            load_matrices(a[0][m], a_address + m * K_TILE_BYTES);
            load_matrices(a[1][m], a_address + m * K_TILE_BYTES + FRAGMENT_BYTES);
        }
        u32 b[N][2][4];
        auto load_b = [&](int n) {
            load_matrices(b[n][0], b_address + n * K_TILE_BYTES);
            load_matrices(b[n][1], b_address + n * K_TILE_BYTES + FRAGMENT_BYTES);
        };
        load_b(0);
#pragma unroll
        for (int n = 0; n < N; n++) {
            // A scheduling barrier that is never taken, since the address is a multiple of 16. Without it, the
            // compiler defers every addition below and spills registers.
            if (IS_SPLIT<F> && n > 0 && n * M % 4 == 0 && stage_address % 16 == n) {
                return;
            }
            if (n + 1 < N) {
                load_b(n + 1);
            }
            // Tensor cores may round towards zero, a bias that would grow with k. So a split format accumulates each
            // k-tile from zero, the small products first, and adds it to `values` outside the tensor cores.
            V k_tile_sums[2 * M][4] = {};
            auto multiply_fragments = [&](int a_fragment, int b_fragment) {
#pragma unroll
                for (int mma_index = 0; mma_index < 2 * M; mma_index++) {
                    const int r = mma_index / 2 * 2;
                    const int c = mma_index % 2 * 2;
                    V* upper = IS_SPLIT<F> ? &k_tile_sums[r][c] : &values[r][4 * n + c];
                    V* lower = IS_SPLIT<F> ? &k_tile_sums[r + 1][c] : &values[r + 1][4 * n + c];
                    mma<F>(upper[0], upper[1], lower[0], lower[1], a[a_fragment][r / 2], b[n][b_fragment], c / 2);
                }
            };
            if constexpr (IS_SPLIT<F>) {
                multiply_fragments(1, 0);
                multiply_fragments(0, 1);
                multiply_fragments(0, 0);
#pragma unroll
                for (int index = 0; index < 8 * M; index++) {
                    values[index / 4][4 * n + index % 4] += k_tile_sums[index / 4][index % 4];
                }
            } else {
                multiply_fragments(0, 0);
                multiply_fragments(1, 1);
            }
        }
    }
};
