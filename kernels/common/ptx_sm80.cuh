// Asynchronous copies and tensor-core products for sm_80 and later. Include common/ptx.cuh, which selects this file.
#pragma once

// Starts an asynchronous copy of 16 aligned bytes from global to shared memory.
DEVICE void copy_async(unsigned destination, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// Commits this thread's uncommitted copies as one group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last `PENDING` groups.
template <int PENDING> DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// d += a b, where a has 16 rows and b has 8 columns, each of 32 bytes. The sum may be rounded towards zero.
#define DEFINE_MMA(name, shape, type)                                                                                \
    DEVICE void name(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0, unsigned b1) { \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                                         \
                     ".f32 "                                                                                         \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
                     : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                                                        \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                \
    }
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_f16, "m16n8k16", "f16")

// d += a b, where a is 8 x 4 and b is 4 x 8.
DEVICE void mma_f64(double& d0, double& d1, double a, double b) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(d0), "+d"(d1)
                 : "d"(a), "d"(b));
}
