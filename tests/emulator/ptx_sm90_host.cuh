// The host references of kernels/common/ptx_sm90.cuh.
//
// A `wgmma` may read shared memory at any time before its wait, so both its start and its wait count as reads. It is
// computed at the wait.
#pragma once
#include "ptx_host.cuh"
#include "wgmma.h"

DEVICE unsigned round_to_nearest_even(float x, int dropped_bits) {
    const unsigned bits = __float_as_uint(x);
    const unsigned mask = (1u << dropped_bits) - 1;
    return (x != x ? 0x7fffffff : bits + mask / 2 + (bits >> dropped_bits & 1)) & ~mask;
}
DEVICE unsigned to_tf32(float x) { return round_to_nearest_even(x, 13); }
DEVICE unsigned to_bf16_pair(float low, float high) {
    return round_to_nearest_even(low, 16) >> 16 | round_to_nearest_even(high, 16);
}

using emulator::fence_async_proxy;

struct WgmmaSums {
    float at[64];
    emulator::WgmmaState state;

    __attribute__((no_sanitize_thread)) ~WgmmaSums() {
        if (state.phase != state.IDLE) {
            emulator::abort_launch("a wgmma was not waited for");
        }
    }
};

DEVICE void fence_sums(WgmmaSums&) {}

SYNC_FUNCTION void advance_wgmma_phase(emulator::WgmmaState& state, int expected_phase) {
    if (state.phase != expected_phase) {
        emulator::abort_launch("a wgmma was not begun, committed and waited for in that order");
    }
    state.phase = decltype(state.phase)((expected_phase + 1) % 3);
}

SYNC_FUNCTION void begin_wgmma(WgmmaSums* d, int count) {
    for (WgmmaSums* end = d + count; d < end; d++) {
        advance_wgmma_phase(d->state, d->state.IDLE);
        memcpy(d->state.sums, d->at, sizeof d->at);
        memset(d->at, 0xff, sizeof d->at);
    }
}

SYNC_FUNCTION void commit_wgmma(WgmmaSums* d, int count) {
    for (WgmmaSums* end = d + count; d < end; d++) {
        advance_wgmma_phase(d->state, d->state.BEGUN);
    }
}

SYNC_FUNCTION void wait_wgmma(WgmmaSums* d, int count) {
    for (WgmmaSums* end = d + count; d < end; d++) {
        advance_wgmma_phase(d->state, d->state.COMMITTED);
        for (int index = 0; index < d->state.pending_count; index++) {
            emulator::check_wgmma_reads(d->state.pending[index], get_shared_address());
        }
        emulator::LaneOperands lane = {{.words = {get_shared_address()}}, {}, &d->state};
        emulator::sync_warp(emulator::WAIT_WGMMA, lane, CALL_SITE);
        d->state.pending_count = 0;
        memcpy(d->at, d->state.sums, sizeof d->at);
    }
}

#define DEFINE_WGMMA(name, kind)                                                                         \
    SYNC_FUNCTION void name(WgmmaSums& d, unsigned long long a, unsigned long long b, bool accumulate) { \
        if (d.state.phase != d.state.BEGUN || d.state.pending_count == 16) {                             \
            emulator::abort_launch("a wgmma was not begun, or its group has more than 16");              \
        }                                                                                                \
        d.state.pending[d.state.pending_count] = {emulator::kind, a, b, accumulate};                     \
        emulator::check_proxy_fence();                                                                   \
        emulator::check_wgmma_reads(d.state.pending[d.state.pending_count++], get_shared_address());     \
    }
DEFINE_WGMMA(wgmma_tf32, MMA_TF32)
DEFINE_WGMMA(wgmma_bf16, MMA_BF16)
DEFINE_WGMMA(wgmma_f16, MMA_F16)
#undef DEFINE_WGMMA
