// A team: the blocks that run one problem in a persistent kernel, with a barrier and reductions in global memory.
//
// Every block of a team runs the same code on its own copy of the scalar state, in shared memory. Reductions give all
// of them the same bits, so they take the same branches. A team of several blocks needs a cooperative launch.
#pragma once
#include "common/thread_group.cuh"
#ifdef COST_KERNEL
#include "sinkhorn/cost_tile.cuh"
constexpr int TILE_SHARED_BYTES = CostTile::SHARED_BYTES;
#else
constexpr int TILE_SHARED_BYTES = 0;
#endif

// The most values of one reduction.
constexpr int MAX_REDUCED_VALUES = 8;
// Shared memory starts with scratch space, which tiles and reductions use in turn. The state follows it.
constexpr int SLOT_BYTES = MAX_REDUCED_VALUES * BLOCK_THREADS * sizeof(double);
constexpr int STATE_OFFSET = TILE_SHARED_BYTES > SLOT_BYTES ? TILE_SHARED_BYTES : SLOT_BYTES;
constexpr int STATE_BYTES = 8192;

// Team t is the blocks from t * team_size. `barriers` has a zeroed cache line for each team, and `partials` is
// [team][2][MAX_REDUCED_VALUES][team_size].
struct TeamArgs {
    i64 team_size, team_count;
    u32* barriers;
    double* partials;
};

// Runs `body` in one thread of each block, to update the state in shared memory.
template <class Body> DEVICE void run_serially(Body body) {
    __syncthreads();
    if (threadIdx.x == 0) {
        body();
    }
    __syncthreads();
}

// One block copies a struct whose size is a multiple of eight bytes, between two barriers.
template <class Struct> DEVICE void copy_struct(Struct& destination, const Struct& source) {
    __syncthreads();
    for (int word = threadIdx.x; word < sizeof(Struct) / 8; word += BLOCK_THREADS) {
        ((u64*)&destination)[word] = ((const u64*)&source)[word];
    }
    __syncthreads();
}

enum ReductionScope { TEAM_SCOPE, BLOCK_SCOPE };

DEVICE_NOINLINE void reduce_slots(int count, u32 max_mask, ReductionScope scope);

struct alignas(16) Team {
    int index, size, rank, parity;
    u32* barrier;
    double* partials;
    double results[MAX_REDUCED_VALUES];

    DEVICE void initialize(const TeamArgs& args) {
        run_serially([&] {
            size = args.team_size;
            index = blockIdx.x / size;
            rank = blockIdx.x % size;
            parity = 0;
            barrier = args.barriers + 32 * index;
            partials = args.partials + (i64)index * 2 * MAX_REDUCED_VALUES * size;
        });
    }

    DEVICE i64 get_thread_index() const { return (i64)rank * BLOCK_THREADS + threadIdx.x; }
    DEVICE i64 count_threads() const { return (i64)size * BLOCK_THREADS; }
    DEVICE bool is_leader() const { return rank == 0 && threadIdx.x == 0; }

    // A thread always has the same indices, so consecutive elementwise loops need no barrier.
    template <class Visit> DEVICE void for_each_index(i64 len, Visit visit) const {
        const i64 stride = count_threads();
#pragma unroll 1
        for (i64 i = get_thread_index(); i < len; i += stride) {
            visit(i);
        }
    }

    // Orders all earlier accesses of the team before all later ones. The arrivals add up to 2^31, so the last one flips
    // the top bit and leaves the rest zero.
    DEVICE void synchronize() const {
        __syncthreads();
        if (size == 1) {
            return;
        }
        if (threadIdx.x == 0) {
            __threadfence();
            const u32 previous = atomicAdd(barrier, rank == 0 ? 0x80000000u - (size - 1) : 1u);
            while (((previous ^ *(volatile u32*)barrier) & 0x80000000u) == 0) {
                yield_block();
            }
            __threadfence();
        }
        __syncthreads();
    }

    // This thread's operand of value `slot` in `reduce_slots`.
    DEVICE static double& get_slot(int slot) {
        return ((double*)get_shared_memory())[slot * BLOCK_THREADS + threadIdx.x];
    }

    // Replaces the first `sum_count` values by their sums, and the rest by their maxima, which ignore NaN. It is also a
    // barrier of the scope.
    template <class... Values> DEVICE void reduce_in(ReductionScope scope, int sum_count, Values&... values) const {
        static_assert(sizeof...(values) <= MAX_REDUCED_VALUES);
        int slot = 0;
        ((get_slot(slot++) = values), ...);
        reduce_slots(sizeof...(values), ~0u << sum_count, scope);
        slot = 0;
        ((values = results[slot++]), ...);
    }

    template <class... Values> DEVICE void reduce(int sum_count, Values&... values) const {
        reduce_in(TEAM_SCOPE, sum_count, values...);
    }

    DEVICE double reduce_sum(double value) const {
        reduce(1, value);
        return value;
    }

    DEVICE double reduce_max(double value) const {
        reduce(0, value);
        return value;
    }

    DEVICE bool reduce_any(bool flag) const { return reduce_max(flag) > 0; }
};

DEVICE Team& get_team() { return *(Team*)(get_shared_memory() + STATE_OFFSET); }

// The kernel's own state in shared memory.
template <class State> DEVICE State& get_shared_state() {
    static_assert(sizeof(Team) + sizeof(State) <= STATE_BYTES);
    return *(State*)(get_shared_memory() + STATE_OFFSET + sizeof(Team));
}

// Writes `Team::results`, in a fixed order with a warp for each slot. Bit s of `max_mask` makes slot s a maximum.
// `partials` alternates between two halves, because a block may start the next reduction while another reads this one.
DEVICE_NOINLINE void reduce_slots(int count, u32 max_mask, ReductionScope scope) {
    Team& team = get_team();
    const ThreadGroup warp(32);
    auto reduce_rows = [&](const double* rows, int len, double* out, int out_stride) {
        for (int slot = threadIdx.x / 32; slot < count; slot += BLOCK_THREADS / 32) {
            const bool is_max = max_mask >> slot & 1;
            auto combine = [&](double a, double b) { return is_max ? fmax(a, b) : a + b; };
            double value = is_max ? -infinity() : 0;
#pragma unroll 4
            for (int index = warp.lane; index < len; index += 32) {
                value = combine(value, rows[slot * len + index]);
            }
            value = warp.reduce(value, combine);
            if (warp.lane == 0) {
                out[slot * out_stride] = value;
            }
        }
    };
    __syncthreads();
    if (scope == BLOCK_SCOPE || team.size == 1) {
        reduce_rows((double*)get_shared_memory(), BLOCK_THREADS, team.results, 1);
    } else {
        double* partials = team.partials + team.parity * MAX_REDUCED_VALUES * team.size;
        reduce_rows((double*)get_shared_memory(), BLOCK_THREADS, partials + team.rank, team.size);
        team.synchronize();
        reduce_rows(partials, team.size, team.results, 1);
        if (threadIdx.x == 0) {
            team.parity ^= 1;
        }
    }
    __syncthreads();
}
