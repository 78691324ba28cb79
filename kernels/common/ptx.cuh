// Inline PTX and NVIDIA-only syntax: one wrapper for each instruction. Those that depend on the architecture are in
// the headers that the last lines select. tests/emulator/ptx_host.cuh has the host reference of each wrapper.
#pragma once

#define DEVICE __device__ __forceinline__

// NVRTC has no <cstddef>. The layout assertions from src/cuda/mirror.rs use this.
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)

// The threads that an SM can hold, from the CUDA Programming Guide's table of compute capabilities.
constexpr bool IS_DATA_CENTRE_GPU = ARCHITECTURE == 80 || ARCHITECTURE == 90 || ARCHITECTURE / 10 == 10;
constexpr int MAX_THREADS_PER_SM = ARCHITECTURE < 80 ? 1024 : IS_DATA_CENTRE_GPU ? 2048 : 1536;

// ptxas ignores a launch bound of more blocks than an SM can hold.
constexpr int clamp_blocks_per_sm(int block_count, int block_threads) {
    return block_count * block_threads > MAX_THREADS_PER_SM ? MAX_THREADS_PER_SM / block_threads : block_count;
}

// Every kernel has 128 threads per block and one argument struct. `min_blocks_per_sm` limits its register count.
#define KERNEL(name, Args, min_blocks_per_sm)                                                      \
    extern "C" __global__ void __launch_bounds__(128, clamp_blocks_per_sm(min_blocks_per_sm, 128)) \
        name(const __grid_constant__ Args args)

DEVICE char* get_shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

// The start of shared memory in the shared address space, for `copy_async` and `load_matrices`.
DEVICE unsigned get_shared_address() { return __cvta_generic_to_shared(get_shared_memory()); }

// The `V` at an address in global memory, which must be aligned for it.
template <class V> DEVICE V& global_ref(const void* address) {
    __builtin_assume(__isGlobal(address));
    return *(V*)address;
}

// Lanes 8q to 8q + 7 pass the addresses of the 16-byte rows of matrix q. Lane l receives word l % 4 of its row l / 4 in
// r[q].
DEVICE void load_matrices(unsigned (&r)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

// The error is at most 2 ulp. Subnormal results are flushed to zero.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The error is at most 1 ulp. Subnormal inputs are flushed to zero.
DEVICE float fast_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE unsigned short to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

DEVICE float from_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

#if ARCHITECTURE >= 80
#include "common/ptx_sm80.cuh"
#else
#include "common/ptx_sm75.cuh"
#endif
