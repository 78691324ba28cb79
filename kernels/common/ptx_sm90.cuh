// The inline PTX for sm_90a: conversions, and the warpgroup matrix instructions, which all 128 threads must call.
// tests/emulator/ptx_sm90_host.cuh has the host reference of each.
#pragma once

// The bits of `x` rounded to nearest even.
DEVICE unsigned to_tf32(float x) {
    unsigned bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

DEVICE unsigned to_bf16_pair(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Orders this thread's earlier writes to shared memory before the reads of a `wgmma` that follows a barrier.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One thread's accumulators of a 64 x 128 product. In lane l of warp w, at[4 j + 2 h + e] is in row 16 w + 8 h + l / 4
// and column 8 j + 2 (l % 4) + e. They must not be accessed between `begin_wgmma` and `wait_wgmma`.
struct WgmmaSums {
    float at[64];
};

// Keeps the compiler from moving accesses to `d` across this point. It emits no instruction.
DEVICE void fence_sums(WgmmaSums& d) {
#pragma unroll
    for (int index = 0; index < 64; index++) {
        asm volatile("" : "+f"(d.at[index])::"memory");
    }
}

// Starts a group of `wgmma`s on the `count` accumulators from `d`, after earlier accesses to them.
DEVICE void begin_wgmma(WgmmaSums* /* d */, int /* count */) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_wgmma(WgmmaSums* /* d */, int /* count */) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

DEVICE void wait_wgmma(WgmmaSums* d, int count) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int index = 0; index < count; index++) {
        fence_sums(d[index]);
    }
}

#define OPERANDS_4(i) "+f"(d.at[i]), "+f"(d.at[i + 1]), "+f"(d.at[i + 2]), "+f"(d.at[i + 3])
#define OPERANDS_16(i) OPERANDS_4(i), OPERANDS_4(i + 4), OPERANDS_4(i + 8), OPERANDS_4(i + 12)

// Starts d = a b^T, plus d if `accumulate`. `a` and `b` are the descriptors of 64 and 128 rows of 32 bytes in shared
// memory. The sum may be rounded towards zero.
#define DEFINE_WGMMA(name, variant, transposes)                                                           \
    DEVICE void name(WgmmaSums& d, unsigned long long a, unsigned long long b, bool accumulate) {         \
        asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128" variant \
                     " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "   \
                     "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "   \
                     "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "  \
                     "%64, %65, p, 1, 1" transposes ";}"                                                  \
                     : OPERANDS_16(0), OPERANDS_16(16), OPERANDS_16(32), OPERANDS_16(48)                  \
                     : "l"(a), "l"(b), "r"((int)accumulate));                                             \
    }
DEFINE_WGMMA(wgmma_tf32, "k8.f32.tf32.tf32", "")
DEFINE_WGMMA(wgmma_bf16, "k16.f32.bf16.bf16", ", 0, 0")
DEFINE_WGMMA(wgmma_f16, "k16.f32.f16.f16", ", 0, 0")
