// A team's stable counting sort by one 8-bit digit: a pass of a radix sort (Satish, Harris and Garland, 2009).
//
// Each warp owns a contiguous range of the elements, and a counter for each digit in shared memory. Ballots rank the
// lanes that share a digit, so there are no atomics, and the result does not depend on the team's size.
#pragma once
#include "common/team.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGIT_COUNT = 1 << DIGIT_BITS;
constexpr int BLOCK_WARPS = BLOCK_THREADS / 32;
constexpr int DIGITS_PER_THREAD = DIGIT_COUNT / BLOCK_THREADS;

// `get_digit(i)` is the digit of element i < len. `block_counts` is [team size][DIGIT_COUNT].
template <class GetDigit> struct StablePartition {
    i64 len;
    u32* block_counts;
    GetDigit get_digit;

    DEVICE static u32* get_counters(int warp) { return (u32*)get_shared_memory() + warp * DIGIT_COUNT; }

    // Calls `visit(i, counter)` for the warp's elements, and increments the counter of each one's digit.
    template <class Visit> DEVICE void advance_counters(Visit visit) const {
        const Team& team = get_team();
        const int lane = threadIdx.x % 32;
        u32* counters = get_counters(threadIdx.x / 32);
        const i64 warp_len = 32 * div_ceil(len, team.count_threads());
        const i64 first = team.get_thread_index() / 32 * warp_len;
        for (i64 start = first; start < min_of(first + warp_len, len); start += 32) {
            const bool is_in_range = start + lane < len;
            const u32 digit = is_in_range ? get_digit(start + lane) : 0;
            u32 peers = __ballot_sync(FULL_MASK, is_in_range);
#pragma unroll
            for (int bit = 0; bit < DIGIT_BITS; bit++) {
                const u32 votes = __ballot_sync(FULL_MASK, digit >> bit & 1);
                peers &= digit >> bit & 1 ? votes : ~votes;
            }
            const u32 counter = counters[digit] + __popc(peers & ((1u << lane) - 1));
            __syncwarp();
            if (is_in_range) {
                visit(start + lane, counter);
                if (peers >> lane == 1) {
                    counters[digit] = counter + 1;
                }
            }
            __syncwarp();
        }
        __syncthreads();
    }

    // Writes `block_counts`, and ends with a barrier.
    DEVICE void count_digits() const {
        __syncthreads();
        for (int index = threadIdx.x; index < BLOCK_WARPS * DIGIT_COUNT; index += BLOCK_THREADS) {
            get_counters(0)[index] = 0;
        }
        __syncthreads();
        advance_counters([](i64, u32) {});
        for (int digit = threadIdx.x; digit < DIGIT_COUNT; digit += BLOCK_THREADS) {
            u32 count = 0;
            for (int warp = 0; warp < BLOCK_WARPS; warp++) {
                count += get_counters(warp)[digit];
            }
            block_counts[get_team().rank * DIGIT_COUNT + digit] = count;
        }
        get_team().synchronize();
    }

    // Calls `visit(i, destination)` with each element's index in sorted order, and ends with a barrier.
    template <class Visit> DEVICE void for_each_destination(Visit visit) const {
        const Team& team = get_team();
        count_digits();
        // Each thread finds the first destinations of consecutive digits.
        u32 offsets[DIGITS_PER_THREAD];
        u32 total = 0;
#pragma unroll
        for (int e = 0; e < DIGITS_PER_THREAD; e++) {
            offsets[e] = total;
#pragma unroll 8
            for (int rank = 0; rank < team.size; rank++) {
                const u32 count = block_counts[rank * DIGIT_COUNT + threadIdx.x * DIGITS_PER_THREAD + e];
                total += count;
                offsets[e] += rank < team.rank ? count : 0;
            }
        }
        u32* thread_totals = get_counters(BLOCK_WARPS);
        thread_totals[threadIdx.x] = total;
        __syncthreads();
        u32 preceding_total = 0;
        for (int thread = 0; thread < threadIdx.x; thread++) {
            preceding_total += thread_totals[thread];
        }
#pragma unroll
        for (int e = 0; e < DIGITS_PER_THREAD; e++) {
            u32 offset = preceding_total + offsets[e];
            for (int warp = 0; warp < BLOCK_WARPS; warp++) {
                u32& counter = get_counters(warp)[threadIdx.x * DIGITS_PER_THREAD + e];
                const u32 count = counter;
                counter = offset;
                offset += count;
            }
        }
        __syncthreads();
        advance_counters(visit);
        team.synchronize();
    }
};

template <class GetDigit>
DEVICE StablePartition<GetDigit> create_partition(i64 len, u32* block_counts, GetDigit get_digit) {
    return {len, block_counts, get_digit};
}
