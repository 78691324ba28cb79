// The warp-wide instructions. Fragment layouts follow the PTX ISA manual's sections on `ldmatrix`, and on the matrix
// fragments for mma.m16n8k8, mma.m16n8k16, mma.m8n8k4 and wgmma.m64nNk16. Lane l has group = l / 4 and lane_in_group =
// l % 4.
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "machine.h"
#include "wgmma.h"

namespace emulator {
namespace {

float decode_element(WarpInstruction instruction, unsigned word, int half) {
    if (instruction == MMA_TF32) {
        return std::bit_cast<float>(word & ~0x1fffu);
    }
    const uint16_t bits = word >> 16 * half;
    return instruction == MMA_BF16 ? std::bit_cast<float>((unsigned)bits << 16) : (float)std::bit_cast<_Float16>(bits);
}

typedef float Row __attribute__((vector_size(32)));
typedef int RowBits __attribute__((vector_size(32)));

// NVIDIA does not specify how tensor cores round. This model aligns the exact products to the largest, truncates each
// 24 bits below it, and rounds the sum towards zero. compare_ptx_wrappers.py reports how often a GPU matches it.
template <int MMA_K> void accumulate_row(Row& sums, const float (&a)[MMA_K], const Row (&b)[MMA_K]) {
    Row terms[MMA_K + 1] = {sums};
    Row ieee_sums = sums;
    for (int k = 0; k < MMA_K; k++) {
        terms[k + 1] = a[k] * b[k];
        ieee_sums += terms[k + 1];
    }
    RowBits exponent = RowBits{} + (25 << 23);
    RowBits total = {};
    for (const Row& term : terms) {
        const RowBits term_exponent = (RowBits)term & 0x7f800000;
        exponent = term_exponent > exponent ? term_exponent : exponent;
    }
    const RowBits is_finite = exponent < 0x7f800000;
    const Row quantum = (Row)(exponent - (24 << 23));
    const Row inverse = 1 / quantum;
    for (const Row& term : terms) {
        total += __builtin_convertvector(is_finite ? term * inverse : 0, RowBits);
    }
    const RowBits magnitude = total < 0 ? -total : total;
    Row truncated = __builtin_convertvector(magnitude, Row);
    truncated = (Row)((RowBits)truncated + (__builtin_convertvector(truncated, RowBits) > magnitude));
    sums = is_finite ? (total < 0 ? -truncated : truncated) * quantum : ieee_sums;
}

// Word r of a is in row `group + 8 (r % 2)`. Word r / 2 of a, and word r of b, is word `lane_in_group + 4 r` along k.
// Accumulator i is in row `group + 8 (i / 2)` and column `2 lane_in_group + i % 2`.
template <WarpInstruction KIND, int ELEMENTS_PER_WORD> void execute_mma(LaneOperands* (&lanes)[32]) {
    float a[16][8 * ELEMENTS_PER_WORD];
    Row b[8 * ELEMENTS_PER_WORD], sums[16];
    for (int l = 0; l < 32; l++) {
        const int group = l / 4;
        const int lane_in_group = l % 4;
        for (int half = 0; half < ELEMENTS_PER_WORD; half++) {
            const unsigned* words = lanes[l]->in.words;
            for (int r = 0; r < 4; r++) {
                a[group + 8 * (r % 2)][(lane_in_group + 4 * (r / 2)) * ELEMENTS_PER_WORD + half] =
                    decode_element(KIND, words[r], half);
            }
            for (int r = 0; r < 2; r++) {
                b[(lane_in_group + 4 * r) * ELEMENTS_PER_WORD + half][group] = decode_element(KIND, words[4 + r], half);
            }
        }
        for (int i = 0; i < 4; i++) {
            sums[group + 8 * (i / 2)][2 * lane_in_group + i % 2] = lanes[l]->out.floats[i];
        }
    }
    for (int row = 0; row < 16; row++) {
        accumulate_row(sums[row], a[row], b);
    }
    for (int l = 0; l < 32; l++) {
        for (int i = 0; i < 4; i++) {
            lanes[l]->out.floats[i] = sums[l / 4 + 8 * (i / 2)][2 * (l % 4) + i % 2];
        }
    }
}

// The shared-memory offset of the 8 x 16-byte core matrix with rows from `8 * row_group`, and the 16 bytes of k in
// `k_half`. A descriptor without swizzle has the address and the strides along k and along rows, each divided by 16.
size_t locate_core_matrix(unsigned long long descriptor, int row_group, int k_half, unsigned shared_address) {
    auto get_field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
    return get_field(0) + k_half * get_field(16) + row_group * get_field(32) - shared_address;
}

// Warp w has rows 16 w to 16 w + 15 of a. Accumulator 4 j + i is laid out as accumulator i of `mma`, in columns from 8
// j.
template <WarpInstruction KIND, int ELEMENTS_PER_WORD>
void execute_wgmma(const PendingWgmma& wgmma, unsigned shared_address, Row (&sums)[16][16]) {
    auto decode_rows = [&](unsigned long long descriptor, int row_group, auto store) {
        for (int k_half = 0; k_half < 2; k_half++) {
            const char* matrix =
                get_shared_memory() + locate_core_matrix(descriptor, row_group, k_half, shared_address);
            for (int index = 0; index < 32 * ELEMENTS_PER_WORD; index++) {
                const unsigned word = ((const unsigned*)matrix)[index / ELEMENTS_PER_WORD];
                store(index / (4 * ELEMENTS_PER_WORD), 4 * ELEMENTS_PER_WORD * k_half + index % (4 * ELEMENTS_PER_WORD),
                      decode_element(KIND, word, index % ELEMENTS_PER_WORD));
            }
        }
    };
    float a[16][8 * ELEMENTS_PER_WORD];
    for (int h = 0; h < 2; h++) {
        decode_rows(wgmma.a, thread_index.x / 32 * 2 + h, [&](int row, int k, float x) { a[8 * h + row][k] = x; });
    }
    for (int j = 0; j < 16; j++) {
        Row b[8 * ELEMENTS_PER_WORD];
        decode_rows(wgmma.b, j, [&](int column, int k, float x) { b[k][column] = x; });
        for (int row = 0; row < 16; row++) {
            sums[j][row] = wgmma.accumulate ? sums[j][row] : Row{};
            accumulate_row(sums[j][row], a[row], b);
        }
    }
}

// Each lane passes its `WgmmaState`, and the address of the first byte of shared memory.
void execute_pending_wgmmas(LaneOperands* (&lanes)[32]) {
    Row sums[16][16];
    auto for_each_accumulator = [&](auto visit) {
        for (int l = 0; l < 32; l++) {
            for (int i = 0; i < 64; i++) {
                visit(((WgmmaState*)lanes[l]->address)->sums[i], sums[i / 4][l / 4 + i / 2 % 2 * 8],
                      2 * (l % 4) + i % 2);
            }
        }
    };
    for_each_accumulator([](float& accumulator, Row& row, int column) { row[column] = accumulator; });
    const WgmmaState& state = *(const WgmmaState*)lanes[0]->address;
    for (int index = 0; index < state.pending_count; index++) {
        const PendingWgmma& wgmma = state.pending[index];
        (wgmma.kind == MMA_TF32   ? execute_wgmma<MMA_TF32, 1>
         : wgmma.kind == MMA_BF16 ? execute_wgmma<MMA_BF16, 2>
                                  : execute_wgmma<MMA_F16, 2>)(wgmma, lanes[0]->in.words[0], sums);
    }
    for_each_accumulator([](float& accumulator, Row& row, int column) { accumulator = row[column]; });
}

}  // namespace

void check_wgmma_reads(const PendingWgmma& wgmma, unsigned shared_address) {
    if ((wgmma.a | wgmma.b) & ~0x3fff3fff3fffULL) {
        abort_launch("a wgmma descriptor has a swizzle, a base offset or a reserved bit");
    }
    const int thread = thread_index.x;
    check_shared_read(locate_core_matrix(wgmma.a, thread / 16, thread / 8 % 2, shared_address) + thread % 8 * 16, 16);
    check_shared_read(locate_core_matrix(wgmma.b, thread % 32 / 2, thread % 2, shared_address), 128);
}

void execute_warp_instruction(WarpInstruction instruction, LaneOperands* (&lanes)[32]) {
    switch (instruction) {
        case SYNC_WARP:
            return;
        case MMA_TF32:
            return execute_mma<MMA_TF32, 1>(lanes);
        case MMA_BF16:
            return execute_mma<MMA_BF16, 2>(lanes);
        case MMA_F16:
            return execute_mma<MMA_F16, 2>(lanes);
        case WAIT_WGMMA:
            return execute_pending_wgmmas(lanes);
        case SHUFFLE:
            for (int l = 0; l < 32; l++) {
                lanes[l]->out.doubles[0] = lanes[(l ^ lanes[l]->in.words[2]) % 32]->in.doubles[0];
            }
            return;
        case BALLOT: {
            unsigned votes = 0;
            for (int l = 0; l < 32; l++) {
                votes |= lanes[l]->in.words[0] << l;
            }
            for (LaneOperands* lane : lanes) {
                lane->out.words[0] = votes;
            }
            return;
        }
        case LOAD_MATRICES:
            for (int l = 0; l < 32; l++) {
                for (int q = 0; q < 4; q++) {
                    lanes[l]->out.words[q] = ((const unsigned*)lanes[8 * q + l / 4]->address)[l % 4];
                }
            }
            return;
        case MMA_F64:
            // a is in row `group` and column `lane_in_group`; b is in row `lane_in_group` and column `group`.
            for (int l = 0; l < 32; l++) {
                for (int i = 0; i < 2; i++) {
                    double& sum = lanes[l]->out.doubles[i];
                    for (int k = 0; k < 4; k++) {
                        sum = std::fma(lanes[l / 4 * 4 + k]->in.doubles[0],
                                       lanes[(2 * (l % 4) + i) * 4 + k]->in.doubles[1], sum);
                    }
                }
            }
    }
}

}  // namespace emulator
