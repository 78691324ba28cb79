// The emulated GPU's interface to the kernels that g++ compiles.
#pragma once
#include <cstddef>

namespace emulator {

struct Dim3 {
    unsigned x, y, z;
};

// A kernel exports one of these, as `<name>_entry`.
struct KernelEntry {
    void (*run)(const void* args);
    size_t args_size;
};

// One lane's operands and results in a warp-wide instruction.
struct LaneOperands {
    union {
        unsigned words[6];
        double doubles[3];
    } in;
    union {
        unsigned words[4];
        float floats[4];
        double doubles[2];
    } out;
    const void* address;
};

enum WarpInstruction { SHUFFLE, BALLOT, SYNC_WARP, LOAD_MATRICES, MMA_TF32, MMA_BF16, MMA_F16, MMA_F64, WAIT_WGMMA };

// The registers of the running GPU thread. They are constant for it, so kernels declare them `const`, which also keeps
// their loads from being instrumented.
#ifdef __SANITIZE_THREAD__
#define SPECIAL_REGISTER extern __thread const
#else
#define SPECIAL_REGISTER extern __thread
#endif
[[gnu::tls_model("initial-exec")]] SPECIAL_REGISTER Dim3 thread_index, block_index;
[[gnu::tls_model("initial-exec")]] SPECIAL_REGISTER size_t shared_memory_address;

[[gnu::always_inline]] inline char* get_shared_memory() { return (char*)shared_memory_address; }

// `call_site` identifies the call in the source. Threads that synchronise must all be at the same one.
void sync_block(const void* call_site);
void sync_warp(WarpInstruction instruction, LaneOperands& lane, const void* call_site);
// Lets the grid's other blocks run, for a thread that polls global memory.
void yield_block();
void copy_async(void* shared, const void* source);
void commit_copies();
void wait_copies(int pending);
// The copies that a thread has waited for need a proxy fence before the barrier that precedes a `wgmma`.
void fence_async_proxy();
void check_proxy_fence();
void check_shared_read(size_t offset, size_t bytes);
void check_global_address(const void* address, size_t alignment);
[[noreturn]] void abort_launch(const char* message);

// The host references of the warp-wide instructions, in warp.cpp.
void execute_warp_instruction(WarpInstruction instruction, LaneOperands* (&lanes)[32]);

}  // namespace emulator
