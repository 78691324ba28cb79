// Runs one PTX wrapper on given words. compare_ptx_wrappers.py compares a GPU's results with the emulator's.
#include "common/ptx.cuh"

// A thread has 16 words of input and 4 of output.
struct WrapperArgs {
    const unsigned* in;
    unsigned* out;
    long long wrapper;
};

KERNEL(run_wrapper, WrapperArgs, 1) {
    const unsigned* in = args.in + 16 * threadIdx.x;
    const unsigned a[4] = {in[0], in[1], in[2], in[3]};
    unsigned out[4] = {};
    float d[4] = {__uint_as_float(in[8]), __uint_as_float(in[9]), __uint_as_float(in[10]), __uint_as_float(in[11])};
    double d_f64[2] = {global_ref<double>(in + 8), global_ref<double>(in + 10)};
    if (args.wrapper == 0) {
        // Each thread passes the address of a row that another thread copied.
        copy_async(get_shared_address() + 16 * threadIdx.x, in);
        commit_copies();
        wait_copies<0>();
        __syncthreads();
        load_matrices(out, get_shared_address() + 16 * (threadIdx.x * 37 % 128));
    }
    if (args.wrapper == 1) {
        mma_tf32(d[0], d[1], d[2], d[3], a, in[4], in[5]);
    }
    if (args.wrapper == 2) {
        mma_bf16(d[0], d[1], d[2], d[3], a, in[4], in[5]);
    }
    if (args.wrapper == 3) {
        mma_f16(d[0], d[1], d[2], d[3], a, in[4], in[5]);
    }
    if (args.wrapper == 4) {
        mma_f64(d_f64[0], d_f64[1], global_ref<double>(in), global_ref<double>(in + 2));
    }
    for (int k = 0; k < 4; k++) {
        if (args.wrapper == 4) {
            d[k] = d_f64[k / 2];
        }
        if (args.wrapper == 5) {
            d[k] = fast_exp2(d[k]);
        }
        if (args.wrapper == 6) {
            d[k] = fast_sqrt(d[k]);
        }
        if (args.wrapper == 7) {
            d[k] = from_f16(to_f16(d[k]));
        }
        args.out[4 * threadIdx.x + k] = args.wrapper == 0 ? out[k] : __float_as_uint(d[k]);
    }
}
