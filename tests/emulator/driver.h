// The state and the checks that the emulated driver's files share. README.md lists the settings and the counters.
#pragma once
#include <atomic>
#include <cstdint>
#include <map>
#include <string>

#include "launch.h"
#include "memory.h"
#include "stream.h"

namespace emulator {

enum Counter {
    WAITS,
    KERNEL_LAUNCHES,
    GRAPH_LAUNCHES,
    UPLOADS,
    UPLOADED_BYTES,
    DOWNLOADED_BYTES,
    ALLOCATIONS,
    COUNTER_COUNT
};

// The address of a device's entry is the handle of its primary context.
struct Context {
    std::atomic<size_t> bytes_in_use;
    std::shared_ptr<Stream> default_stream;
};

struct DriverState {
    Context contexts[MAX_DEVICE_COUNT];
    // Guards the fields below, and every `default_stream`.
    std::mutex mutex;
    std::map<const char*, size_t> pinned_allocations;
    std::map<Stream*, std::shared_ptr<Stream>> streams;
    std::map<Stream*, Capture> captures;
};

struct Function {
    std::string name;
    const KernelEntry* entry;
    int device;
    std::atomic<size_t> max_shared_bytes = 48 * 1024;
};

struct Launch {
    Function* function;
    Dim3 grid, block;
    unsigned shared_bytes;
    void **params, **extra;
};

extern DriverState& state;
// The number of contexts on this thread's stack.
extern thread_local int context_depth;

long get_setting(const char* name, long default_value);
void trace_event(const std::string& event);
Status report_error(Status status, const std::string& reason);
// With so few SMs, small problems use the launch configurations of large ones.
int get_sm_count();
void add_count(Counter counter, uint64_t count = 1);
int get_current_device();

Operation build_fill(void* destination, unsigned char value, size_t bytes);
// The source is device memory or pinned memory, and is read when the operation runs.
Operation build_copy_to_device(void* destination, const void* source, size_t bytes);

// The handles 0 and 1 name the default stream. Returns null for a stream of another device, or a destroyed one.
std::shared_ptr<Stream> find_stream(Stream* handle);

// Fails, and invalidates the capture, if `stream` is being captured.
Status reject_if_capturing(Stream* stream, const char* call);
// The rule of `cuThreadExchangeStreamCaptureMode` for calls that allocate, free, query or block.
Status check_unsafe_call(const char* call);
// Appends to the stream or, during a capture, to its graph.
Status submit_operation(Stream& stream, Operation operation);

// Returns null if the launch may be cooperative.
const char* find_cooperative_error(const Launch& launch);
Status build_launch(const Launch& launch, Operation& operation);

}  // namespace emulator

#define RETURN_IF_FAILED(call)       \
    if (const Status failure = call) \
    return failure
#define REQUIRE_CONTEXT \
    if (!context_depth) \
    return report_error(INVALID_CONTEXT, std::string(__func__) + " requires a current context")
// Defines `stream` from `handle`.
#define REQUIRE_STREAM                                          \
    REQUIRE_CONTEXT;                                            \
    const std::shared_ptr<Stream> stream = find_stream(handle); \
    if (!stream)                                                \
    return report_error(INVALID_HANDLE, std::string(__func__) + " requires a stream of the current device")
#define REJECT_IF_CAPTURING RETURN_IF_FAILED(reject_if_capturing(stream.get(), __func__))
#define CHECK_UNSAFE_CALL RETURN_IF_FAILED(check_unsafe_call(__func__))
