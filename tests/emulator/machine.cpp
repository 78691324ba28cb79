// Runs a block's threads as fibers, which yield at barriers and warp-wide instructions. The order of blocks, warps and
// lanes is reversed at each launch, to expose results that depend on it. A block runs to its end before the next one
// starts, unless it polls global memory; each block in progress has its own `Machine`.
//
// Kernels are compiled with -fsanitize=thread but linked to the hooks at the end of this file, so every load and
// store is checked for its bounds, its alignment and, in shared memory, for data races.
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "launch.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr int BLOCK_THREADS = 128;
constexpr size_t STACK_BYTES = 64 * 1024 + 192;
constexpr size_t MAX_SHARED_BYTES = 227 * 1024;

struct AsyncCopy {
    void* destination;
    const void* source;
    int group;
};

struct Fiber {
    void* context[5];
    enum { RUNNING, AT_WARP, AT_BLOCK, DONE } state;
    const void* call_site;
    WarpInstruction instruction;
    std::deque<AsyncCopy> copies;
    int committed_group_count;
    // Whether a completed copy has had no proxy fence: now, and at the last barrier.
    bool needs_fence, needed_fence_at_barrier;
};

// The last access to a word of shared memory. Each barrier starts a new epoch, and two threads' accesses are ordered
// only if their epochs differ.
struct AccessRecord {
    uint32_t block_epoch, warp_epoch;
    uint8_t thread;
    bool by_several_lanes, by_several_warps;
};

struct WordState {
    AccessRecord write, read;
    bool has_pending_copy;
};

struct Machine {
    alignas(128) char shared[MAX_SHARED_BYTES];
    alignas(16) char stacks[BLOCK_THREADS][STACK_BYTES];
    WordState words[MAX_SHARED_BYTES / 4];
    // An interval is one warp's run to its next barrier or `__syncwarp`. Once several lanes have read a word in it,
    // further reads can neither race nor change its state. This is the last interval in which that held.
    uint32_t broadcast_intervals[MAX_SHARED_BYTES / 4];
    uint32_t interval;
    Fiber fibers[BLOCK_THREADS];
    LaneOperands* lanes[BLOCK_THREADS / 32][32];
    void* scheduler[5];
    const KernelEntry* entry;
    const void* args;
    size_t shared_bytes;
    Dim3 block;
    int order_mask;
    // The warp to run next, as a thread index, and whether `polling_thread` has yielded to the other blocks.
    int position, polling_thread;
    bool is_polling;
    uint32_t block_epoch, warp_epochs[BLOCK_THREADS / 32];
    const char* error;
    void* allocation;
};

[[gnu::tls_model("initial-exec")]] thread_local Machine* machine;

[[noreturn, gnu::noipa]] void jump_to_context(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void swap_context(void** source, void** destination) {
    if (!__builtin_setjmp(source)) {
        jump_to_context(destination);
    }
}

// Switches to the warp's next lane or, after its last, to the scheduler.
void yield_fiber() {
    Machine& gpu = *machine;
    const int thread = thread_index.x;
    const int next = (thread ^ gpu.order_mask) + 1;
    if (next % 32 != 0) {
        thread_index.x = next ^ gpu.order_mask;
    }
    swap_context(gpu.fibers[thread].context, next % 32 != 0 ? gpu.fibers[thread_index.x].context : gpu.scheduler);
}

void run_fiber() {
    swap_context(machine->fibers[thread_index.x].context, machine->scheduler);
    for (;;) {
        machine->entry->run(machine->args);
        Fiber& fiber = machine->fibers[thread_index.x];
        if (!fiber.copies.empty()) {
            abort_launch("a thread ended with copies in flight");
        }
        fiber.state = Fiber::DONE;
        fiber.call_site = nullptr;
        yield_fiber();
    }
}

[[gnu::noipa]] void start_fiber(Machine& gpu, int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = gpu.stacks[thread], .ss_flags = 0, .ss_size = STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    thread_index.x = thread;
    if (!__builtin_setjmp(gpu.scheduler)) {
        setcontext(&context);
    }
}

bool is_converged(const Fiber* fibers, int count, int stride) {
    for (int index = stride; index < count; index += stride) {
        if (fibers[index].state != fibers[0].state || fibers[index].call_site != fibers[0].call_site) {
            return false;
        }
    }
    return true;
}

void begin_interval(Machine& gpu) {
    if (++gpu.interval == 0) {
        memset(gpu.broadcast_intervals, 0, sizeof gpu.broadcast_intervals);
        gpu.interval = 1;
    }
}

// Each warp runs to its next block barrier before the next warp starts, which is the worst order for a missing barrier.
// It returns early with `is_polling` set, and then resumes at the next call.
const char* run_block(Machine& gpu) {
    machine = &gpu;
    block_index = gpu.block;
    shared_memory_address = (uintptr_t)gpu.shared;
    do {
        for (; gpu.position < BLOCK_THREADS; gpu.position += 32) {
            const int warp = (gpu.position ^ gpu.order_mask) / 32;
            const Fiber* fibers = gpu.fibers + 32 * warp;
            begin_interval(gpu);
            for (;;) {
                thread_index.x =
                    std::exchange(gpu.is_polling, false) ? gpu.polling_thread : gpu.position ^ gpu.order_mask;
                swap_context(gpu.scheduler, gpu.fibers[thread_index.x].context);
                if (gpu.error || gpu.is_polling) {
                    return gpu.error;
                }
                if (!is_converged(fibers, 32, 1)) {
                    return "a warp's lanes are at different synchronisation points";
                }
                if (fibers[0].state != Fiber::AT_WARP) {
                    break;
                }
                if (fibers[0].instruction == SYNC_WARP) {
                    gpu.warp_epochs[warp]++;
                    begin_interval(gpu);
                }
                execute_warp_instruction(fibers[0].instruction, gpu.lanes[warp]);
            }
        }
        if (!is_converged(gpu.fibers, BLOCK_THREADS, 32)) {
            return "a barrier is divergent";
        }
        gpu.block_epoch++;
        gpu.position = 0;
    } while (gpu.fibers[0].state != Fiber::DONE);
    return nullptr;
}

struct MachineDeleter {
    void operator()(Machine* gpu) const {
        void* allocation = gpu->allocation;
        gpu->~Machine();
        free(allocation);
    }
};
typedef std::unique_ptr<Machine, MachineDeleter> MachinePointer;

// `calloc` commits only the pages of the stacks that are used.
MachinePointer create_machine() {
    const uintptr_t allocation = (uintptr_t)calloc(1, sizeof(Machine) + alignof(Machine));
    machine = new ((void*)(allocation + -allocation % alignof(Machine))) Machine;
    machine->allocation = (void*)allocation;
    machine->position = 0;
    machine->is_polling = false;
    machine->error = nullptr;
    machine->block_epoch = 1;
    machine->interval = 0;
    for (int thread = 0; thread < BLOCK_THREADS; thread++) {
        start_fiber(*machine, thread);
    }
    return MachinePointer(machine);
}

void check_shared(Machine& gpu, size_t offset, size_t bytes, bool is_write) {
    if (offset >= MAX_SHARED_BYTES || offset + bytes > gpu.shared_bytes) {
        abort_launch("an access is outside the launch's shared memory");
    }
    const AccessRecord current = {gpu.block_epoch, gpu.warp_epochs[thread_index.x / 32], (uint8_t)thread_index.x, false,
                                  false};
    auto races_with = [&](const AccessRecord& previous) {
        if (previous.block_epoch != current.block_epoch) {
            return false;
        }
        if (previous.by_several_warps || previous.thread / 32 != current.thread / 32) {
            return true;
        }
        return previous.warp_epoch == current.warp_epoch &&
               (previous.by_several_lanes || previous.thread != current.thread);
    };
    for (WordState* word = gpu.words + offset / 4; word <= gpu.words + (offset + bytes - 1) / 4; word++) {
        if (word->has_pending_copy) {
            abort_launch("shared memory is used before its copy was waited for");
        }
        if (races_with(word->write) || (is_write && races_with(word->read))) {
            abort_launch("two threads have a data race in shared memory");
        }
        const AccessRecord previous = word->read;
        (is_write ? word->write : word->read) = current;
        if (is_write || previous.block_epoch != current.block_epoch) {
            continue;
        }
        word->read.by_several_warps = previous.by_several_warps || previous.thread / 32 != current.thread / 32;
        word->read.by_several_lanes = races_with(previous);
        if (word->read.by_several_lanes) {
            gpu.broadcast_intervals[word - gpu.words] = gpu.interval;
        }
    }
}

size_t get_shared_offset(const void* address) { return (uintptr_t)address - (uintptr_t)machine->shared; }

void check_alignment(const void* address, size_t alignment) {
    if ((uintptr_t)address & (alignment - 1)) {
        abort_launch("an address is misaligned");
    }
}

[[gnu::noinline]] void check_access(const void* address, size_t bytes, size_t alignment, bool is_write) {
    Machine& gpu = *machine;
    if ((uintptr_t)address - (uintptr_t)gpu.stacks[thread_index.x] < STACK_BYTES) {
        return;
    }
    if (!is_write && (uintptr_t)address - (uintptr_t)gpu.args < gpu.entry->args_size) {
        return;
    }
    check_alignment(address, alignment);
    if (get_shared_offset(address) < MAX_SHARED_BYTES) {
        return check_shared(gpu, get_shared_offset(address), bytes, is_write);
    }
    if (!is_allocated(address, bytes)) {
        abort_launch("an access is outside every allocation");
    }
}

// `check_access`, with its most frequent cases inlined.
template <size_t BYTES, bool IS_WRITE> [[gnu::always_inline]] inline void check_sized_access(const void* address) {
    constexpr size_t ALIGNMENT = BYTES < 8 ? BYTES : 8;
    const Machine& gpu = *machine;
    const size_t offset = (uintptr_t)address - (uintptr_t)gpu.shared;
    if (offset % ALIGNMENT == 0) {
        if (!IS_WRITE && offset < MAX_SHARED_BYTES - BYTES) {
            bool is_broadcast = true;
            for (size_t word = 0; word < (BYTES + 3) / 4; word++) {
                is_broadcast &= gpu.broadcast_intervals[offset / 4 + word] == gpu.interval;
            }
            if (is_broadcast) {
                return;
            }
        } else if ((uintptr_t)address - (uintptr_t)gpu.stacks[thread_index.x] < STACK_BYTES ||
                   is_allocated(address, BYTES)) {
            return;
        }
    }
    check_access(address, BYTES, ALIGNMENT, IS_WRITE);
}

}  // namespace

__thread Dim3 thread_index, block_index;
__thread size_t shared_memory_address;

void abort_launch(const char* reason) {
    machine->error = reason;
    jump_to_context(machine->scheduler);
}

void sync_block(const void* call_site) {
    Fiber& fiber = machine->fibers[thread_index.x];
    fiber.state = Fiber::AT_BLOCK;
    fiber.needed_fence_at_barrier = fiber.needs_fence;
    fiber.call_site = call_site;
    yield_fiber();
}

void yield_block() {
    Machine& gpu = *machine;
    gpu.is_polling = true;
    gpu.polling_thread = thread_index.x;
    swap_context(gpu.fibers[thread_index.x].context, gpu.scheduler);
}

void sync_warp(WarpInstruction instruction, LaneOperands& lane, const void* call_site) {
    Machine& gpu = *machine;
    if (instruction == LOAD_MATRICES) {
        check_alignment(lane.address, 16);
        check_shared(gpu, get_shared_offset(lane.address), 16, false);
    }
    Fiber& fiber = gpu.fibers[thread_index.x];
    fiber.state = Fiber::AT_WARP;
    fiber.call_site = call_site;
    fiber.instruction = instruction;
    gpu.lanes[thread_index.x / 32][thread_index.x % 32] = &lane;
    yield_fiber();
}

void check_global_address(const void* address, size_t alignment) {
    check_alignment(address, alignment);
    if (!is_allocated(address, 1)) {
        abort_launch("an access is outside every allocation");
    }
}

// A copy may complete at any time before its wait, so both its start and its wait count as writes.
void copy_async(void* shared, const void* source) {
    check_alignment(shared, 16);
    check_global_address(source, 16);
    check_access(source, 16, 16, false);
    check_shared(*machine, get_shared_offset(shared), 16, true);
    for (int word = 0; word < 4; word++) {
        machine->words[get_shared_offset(shared) / 4 + word].has_pending_copy = true;
    }
    Fiber& fiber = machine->fibers[thread_index.x];
    fiber.copies.push_back({shared, source, fiber.committed_group_count});
}

void fence_async_proxy() { machine->fibers[thread_index.x].needs_fence = false; }

void check_proxy_fence() {
    if (machine->fibers[thread_index.x].needed_fence_at_barrier) {
        abort_launch("a wgmma reads a copy that had no proxy fence before the barrier");
    }
}

void check_shared_read(size_t offset, size_t bytes) { check_shared(*machine, offset, bytes, false); }

void commit_copies() { machine->fibers[thread_index.x].committed_group_count++; }

void wait_copies(int pending) {
    Fiber& fiber = machine->fibers[thread_index.x];
    for (; !fiber.copies.empty() && fiber.copies.front().group < fiber.committed_group_count - pending;
         fiber.copies.pop_front()) {
        const AsyncCopy& copy = fiber.copies.front();
        for (int word = 0; word < 4; word++) {
            machine->words[get_shared_offset(copy.destination) / 4 + word].has_pending_copy = false;
        }
        check_shared(*machine, get_shared_offset(copy.destination), 16, true);
        memcpy(copy.destination, copy.source, 16);
        fiber.needs_fence = true;
    }
}

std::string launch_grid(const KernelEntry& entry, Dim3 grid, size_t shared_bytes, const void* args) {
    thread_local std::vector<MachinePointer> idle_machines;
    thread_local int order_mask;
    order_mask ^= BLOCK_THREADS - 1;
    const size_t block_count = (size_t)grid.x * grid.y * grid.z;
    std::deque<MachinePointer> polling_machines;
    // The number of consecutive resumptions after which the block was still at the same barrier.
    size_t stalled_count = 0;
    for (size_t position = 0; position < block_count || !polling_machines.empty();) {
        MachinePointer gpu;
        if (position < block_count && stalled_count >= polling_machines.size()) {
            if (idle_machines.empty()) {
                idle_machines.push_back(create_machine());
            }
            gpu = std::move(idle_machines.back());
            idle_machines.pop_back();
            const size_t index = order_mask ? block_count - 1 - position : position;
            position++;
            gpu->entry = &entry;
            gpu->args = args;
            gpu->shared_bytes = shared_bytes;
            gpu->order_mask = order_mask;
            gpu->block = {unsigned(index % grid.x), unsigned(index / grid.x % grid.y),
                          unsigned(index / grid.x / grid.y)};
            memset(gpu->shared, 0xff, shared_bytes);
        } else if (stalled_count >= polling_machines.size()) {
            return "every remaining block waits for another";
        } else {
            gpu = std::move(polling_machines.front());
            polling_machines.pop_front();
        }
        const uint32_t previous_epoch = gpu->block_epoch;
        if (const char* reason = run_block(*gpu)) {
            const size_t index = (gpu->block.z * (size_t)grid.y + gpu->block.y) * grid.x + gpu->block.x;
            return reason + (" (block " + std::to_string(index) + ", thread " + std::to_string(thread_index.x) + ")");
        }
        stalled_count = gpu->block_epoch == previous_epoch ? stalled_count + 1 : 0;
        if (gpu->is_polling) {
            polling_machines.push_back(std::move(gpu));
        } else {
            idle_machines.push_back(std::move(gpu));
        }
    }
    return "";
}

}  // namespace emulator

#define DEFINE_ACCESS_HOOKS(bytes)                                                                  \
    void __tsan_read##bytes(void* address) { emulator::check_sized_access<bytes, false>(address); } \
    void __tsan_write##bytes(void* address) { emulator::check_sized_access<bytes, true>(address); }

extern "C" {
DEFINE_ACCESS_HOOKS(1)
DEFINE_ACCESS_HOOKS(2)
DEFINE_ACCESS_HOOKS(4)
DEFINE_ACCESS_HOOKS(8)
DEFINE_ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { emulator::check_access(address, bytes, 1, false); }
void __tsan_write_range(void* address, size_t bytes) { emulator::check_access(address, bytes, 1, true); }
void __tsan_init() {}
}
