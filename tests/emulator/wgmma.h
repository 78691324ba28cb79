// The state of one thread's `wgmma` accumulators, shared by ptx_sm90_host.cuh and warp.cpp.
#pragma once
#include "machine.h"

namespace emulator {

// One `wgmma` that has started. `a` and `b` are shared-memory descriptors, and `kind` is the `mma` of the same type.
struct PendingWgmma {
    WarpInstruction kind;
    unsigned long long a, b;
    bool accumulate;
};

// From `begin_wgmma` to `wait_wgmma`, the values are in `sums`, and the kernel sees NaN.
struct WgmmaState {
    enum { IDLE, BEGUN, COMMITTED } phase = IDLE;
    int pending_count = 0;
    PendingWgmma pending[16];
    float sums[64];
};

// Checks this lane's part of the warp's reads of shared memory, whose first byte has the address `shared_address`.
void check_wgmma_reads(const PendingWgmma& wgmma, unsigned shared_address);

}  // namespace emulator
