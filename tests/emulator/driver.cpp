// Devices, contexts, settings and counters.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace emulator {

long get_setting(const char* name, long default_value) {
    const char* text = getenv(name);
    return text ? atol(text) : default_value;
}

void trace_event(const std::string& event) {
    static const bool is_enabled = get_setting("EMULATOR_TRACE", 0);
    if (is_enabled) {
        fprintf(stderr, "emulator: %s\n", event.c_str());
    }
}

Status report_error(Status status, const std::string& reason) {
    fprintf(stderr, "emulator: %s\n", reason.c_str());
    return status;
}

static int get_device_count() { return std::min<long>(get_setting("EMULATOR_GPU_COUNT", 1), MAX_DEVICE_COUNT); }

int get_sm_count() { return get_setting("EMULATOR_SM_COUNT", 2); }

static thread_local uint64_t thread_counts[COUNTER_COUNT];
static std::atomic<uint64_t> process_counts[COUNTER_COUNT];

void add_count(Counter counter, uint64_t count) {
    thread_counts[counter] += count;
    process_counts[counter] += count;
}

constexpr int MAX_CONTEXT_DEPTH = 64;
static thread_local int context_stack[MAX_CONTEXT_DEPTH];
thread_local int context_depth;

// Never destroyed, because other threads may call the driver while the process exits.
DriverState& state = *new DriverState;

int get_current_device() { return context_stack[context_depth - 1]; }

}  // namespace emulator

using namespace emulator;

extern "C" {

// Not a driver function. Writes the counters of the calling thread, or of the process, in the order of `Counter`.
void emulator_get_counts(uint64_t* counts, int is_process_wide) {
    for (int counter = 0; counter < COUNTER_COUNT; counter++) {
        counts[counter] = is_process_wide ? process_counts[counter].load() : thread_counts[counter];
    }
}

Status cuGetErrorString(Status status, const char** text) {
    *text = status == NO_DEVICE       ? "no CUDA-capable device is detected"
            : status == OUT_OF_MEMORY ? "out of memory"
                                      : "the emulator rejected the call";
    return SUCCESS;
}

Status cuInit(unsigned) { return get_device_count() ? SUCCESS : NO_DEVICE; }
Status cuDriverGetVersion(int* version) {
    *version = get_setting("EMULATOR_DRIVER", 13000);
    return SUCCESS;
}
Status cuDeviceGetCount(int* count) {
    *count = get_device_count();
    return SUCCESS;
}
Status cuDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return ordinal < get_device_count() ? SUCCESS : INVALID_DEVICE;
}

Status cuDeviceGetAttribute(int* value, int attribute, int) {
    const long capability = get_setting("EMULATOR_CAPABILITY", 90);
    switch (attribute) {
        case 16:
            *value = get_sm_count();
            return SUCCESS;
        case 75:
            *value = capability / 10;
            return SUCCESS;
        case 76:
            *value = capability % 10;
            return SUCCESS;
        default:
            return INVALID_VALUE;
    }
}

Status cuDevicePrimaryCtxRetain(Context** context, int device) {
    if (device < 0 || device >= get_device_count()) {
        return INVALID_DEVICE;
    }
    *context = state.contexts + device;
    return SUCCESS;
}

Status cuCtxPushCurrent_v2(Context* context) {
    if (context < state.contexts || context >= state.contexts + MAX_DEVICE_COUNT) {
        return INVALID_CONTEXT;
    }
    // Tests push without popping, so the oldest entry is discarded.
    if (context_depth == MAX_CONTEXT_DEPTH) {
        std::copy(context_stack + 1, context_stack + context_depth--, context_stack);
    }
    context_stack[context_depth++] = context - state.contexts;
    return SUCCESS;
}

Status cuCtxGetCurrent(Context** context) {
    *context = context_depth ? state.contexts + get_current_device() : nullptr;
    return SUCCESS;
}

Status cuCtxPopCurrent_v2(Context** context) {
    REQUIRE_CONTEXT;
    cuCtxGetCurrent(context);
    context_depth--;
    return SUCCESS;
}
}
