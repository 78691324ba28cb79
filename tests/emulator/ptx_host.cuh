// The host references of kernels/common/ptx.cuh, and of the CUDA built-in functions that the kernels use.
#pragma once
#include <math.h>

#include <cstddef>
#include <cstring>

#include "machine.h"

#define DEVICE inline __attribute__((always_inline))
#define DEVICE_NOINLINE inline __attribute__((noinline, visibility("hidden")))
#define OFFSET_OF(Struct, field) offsetof(Struct, field)
// Never inlined, so that the return address identifies the call site.
#define SYNC_FUNCTION static __attribute__((noipa, no_sanitize_thread, unused))
#define CALL_SITE __builtin_return_address(0)

#define KERNEL(name, Args, min_blocks_per_sm)                                                                         \
    static void name##_body(const Args& args);                                                                        \
    extern "C" const emulator::KernelEntry name##_entry = {[](const void* args) { name##_body(*(const Args*)args); }, \
                                                           sizeof(Args)};                                             \
    static void name##_body(const Args& args)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index

using emulator::commit_copies, emulator::get_shared_memory, emulator::yield_block;

// Non-zero, as on a GPU that reserves some shared memory for the system.
DEVICE unsigned get_shared_address() { return 1024; }
DEVICE char* to_shared_pointer(unsigned address) { return get_shared_memory() + (address - get_shared_address()); }
DEVICE void copy_async(unsigned destination, const void* source) {
    emulator::copy_async(to_shared_pointer(destination), source);
}

template <int PENDING> DEVICE void wait_copies() { emulator::wait_copies(PENDING); }

template <class V> DEVICE V& global_ref(const void* address) {
    emulator::check_global_address(address, alignof(V));
    return *(V*)address;
}

DEVICE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
DEVICE double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
DEVICE long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
DEVICE int __popc(unsigned bits) { return __builtin_popcount(bits); }
DEVICE int __ffs(unsigned bits) { return __builtin_ffs(bits); }
template <class V> DEVICE V sinpi(V x) { return sin(M_PI * x); }

// Fibers yield only at synchronisation points, so these are atomic.
template <class V> DEVICE V atomicExch(V* address, V value) {
    const V previous = *address;
    *address = value;
    return previous;
}
template <class V> DEVICE V atomicMax(V* address, V value) {
    return atomicExch(address, value > *address ? value : *address);
}
template <class V> DEVICE V atomicMin(V* address, V value) {
    return atomicExch(address, value < *address ? value : *address);
}
template <class V> DEVICE V atomicAdd(V* address, V value) { return atomicExch(address, *address + value); }
template <class V> DEVICE V atomicCAS(V* address, V expected, V value) {
    return atomicExch(address, *address == expected ? value : *address);
}
DEVICE void __threadfence() {}

DEVICE unsigned short to_f16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
DEVICE float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

// Flips the last bit of an inexact result, so that tests see the error that the PTX manual allows.
DEVICE float perturb_last_bit(float y, bool is_exact) {
    return y < 0x1p-126f ? 0 : is_exact || !isfinite(y) ? y : __uint_as_float(__float_as_uint(y) ^ 1);
}
DEVICE float fast_exp2(float x) { return perturb_last_bit(exp2f(x), x == 0); }
DEVICE float fast_sqrt(float x) { return x < 0x1p-126f ? 0 : sqrtf(x); }

SYNC_FUNCTION void __syncthreads() { emulator::sync_block(CALL_SITE); }

SYNC_FUNCTION void __syncwarp() {
    emulator::LaneOperands lane;
    emulator::sync_warp(emulator::SYNC_WARP, lane, CALL_SITE);
}

SYNC_FUNCTION unsigned __ballot_sync(unsigned mask, bool vote) {
    if (mask != ~0u) {
        emulator::abort_launch("only whole warps are emulated");
    }
    emulator::LaneOperands lane;
    lane.in.words[0] = vote;
    emulator::sync_warp(emulator::BALLOT, lane, CALL_SITE);
    return lane.out.words[0];
}

template <class V> SYNC_FUNCTION V __shfl_xor_sync(unsigned mask, V value, int lane_offset) {
    if (mask != ~0u) {
        emulator::abort_launch("only whole warps are emulated");
    }
    emulator::LaneOperands lane;
    memcpy(lane.in.words, &value, sizeof value);
    lane.in.words[2] = lane_offset;
    emulator::sync_warp(emulator::SHUFFLE, lane, CALL_SITE);
    memcpy(&value, lane.out.words, sizeof value);
    return value;
}

SYNC_FUNCTION void load_matrices(unsigned (&r)[4], unsigned address) {
    emulator::LaneOperands lane;
    lane.address = to_shared_pointer(address);
    emulator::sync_warp(emulator::LOAD_MATRICES, lane, CALL_SITE);
    memcpy(r, lane.out.words, sizeof r);
}

#define DEFINE_MMA(name, instruction)                                                                              \
    SYNC_FUNCTION void name(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0,       \
                            unsigned b1) {                                                                         \
        emulator::LaneOperands lane = {{.words = {a[0], a[1], a[2], a[3], b0, b1}}, {.floats = {d0, d1, d2, d3}}}; \
        emulator::sync_warp(emulator::instruction, lane, CALL_SITE);                                               \
        d0 = lane.out.floats[0];                                                                                   \
        d1 = lane.out.floats[1];                                                                                   \
        d2 = lane.out.floats[2];                                                                                   \
        d3 = lane.out.floats[3];                                                                                   \
    }
DEFINE_MMA(mma_tf32, MMA_TF32)
DEFINE_MMA(mma_bf16, MMA_BF16)
DEFINE_MMA(mma_f16, MMA_F16)
#undef DEFINE_MMA

SYNC_FUNCTION void mma_f64(double& d0, double& d1, double a, double b) {
    emulator::LaneOperands lane = {{.doubles = {a, b}}, {.doubles = {d0, d1}}};
    emulator::sync_warp(emulator::MMA_F64, lane, CALL_SITE);
    d0 = lane.out.doubles[0];
    d1 = lane.out.doubles[1];
}
