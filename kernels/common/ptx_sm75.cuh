// The wrappers of ptx_sm80.cuh for sm_75 (Turing), which has no `cp.async` and only f16 tensor cores. Include
// common/ptx.cuh, which selects this file.
//
// The fragment layouts are those of `mma.m16n8k8`, `mma.m16n8k16` and `mma.m8n8k4` in the PTX ISA manual. Lane
// 4 g + t holds part t of row g (and g + 8) of a, part t of column g of b, and columns 2 t and 2 t + 1 of those rows of
// d.
#pragma once

// The copy is synchronous, so there is nothing to commit or to wait for.
DEVICE void copy_async(unsigned destination, const void* source) {
    asm volatile(
        "{\n"
        ".reg .b32 w<4>;\n"
        "ld.global.cg.v4.b32 {w0, w1, w2, w3}, [%1];\n"
        "st.shared.v4.b32 [%0], {w0, w1, w2, w3};\n"
        "}" ::"r"(destination),
        "l"(source)
        : "memory");
}
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void wait_copies() {}

// Two m16n8k8 products, one for each half of k.
DEVICE void mma_f16(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
}

// Part `part` of this lane's row of a.
template <class V> DEVICE V shuffle_row(V a, int part) { return __shfl_sync(~0u, a, part, 4); }

// Part `part` of the column of b that gives this lane's first or second `column` (0 or 1) of d.
template <class V> DEVICE V shuffle_column(V b, int column, int part) {
    return __shfl_sync(~0u, b, threadIdx.x % 4 * 8 + column * 4 + part);
}

// d += a b by multiply-adds, for words of one TF32 or two bf16 elements. The products are exact in f32. They are summed
// from zero, so d is rounded once, as on a tensor core.
template <int ELEMENTS_PER_WORD>
DEVICE void mma_simt(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const auto decode_element = [](unsigned word, int element) {
        return __uint_as_float(ELEMENTS_PER_WORD == 1 ? word & ~0x1fffu : element ? word & ~0xffffu : word << 16);
    };
    float sums[4] = {};
    // Unrolling this loop in each of a tile's products would overflow the instruction cache.
#pragma unroll 1
    for (int part = 0; part < 4; part++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const unsigned b = half ? b1 : b0;
            const unsigned rows[2] = {shuffle_row(a[2 * half], part), shuffle_row(a[2 * half + 1], part)};
            const unsigned columns[2] = {shuffle_column(b, 0, part), shuffle_column(b, 1, part)};
#pragma unroll
            for (int index = 0; index < 4 * ELEMENTS_PER_WORD; index++) {
                const int element = index / 4;
                sums[index % 4] = fmaf(decode_element(rows[index % 4 / 2], element),
                                       decode_element(columns[index % 2], element), sums[index % 4]);
            }
        }
    }
    d0 += sums[0];
    d1 += sums[1];
    d2 += sums[2];
    d3 += sums[3];
}

DEVICE void mma_tf32(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_simt<1>(d0, d1, d2, d3, a, b0, b1);
}

DEVICE void mma_bf16(float& d0, float& d1, float& d2, float& d3, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_simt<2>(d0, d1, d2, d3, a, b0, b1);
}

DEVICE void mma_f64(double& d0, double& d1, double a, double b) {
#pragma unroll 1
    for (int k = 0; k < 4; k++) {
        const double a_element = shuffle_row(a, k);
        d0 = fma(a_element, shuffle_column(b, 0, k), d0);
        d1 = fma(a_element, shuffle_column(b, 1, k), d1);
    }
}
