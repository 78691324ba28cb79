// Allocations, copies and fills.
#include <cstdlib>
#include <cstring>

#include "driver.h"

namespace emulator {

static bool is_pinned(const void* address) {
    const std::lock_guard guard(state.mutex);
    auto next_allocation = state.pinned_allocations.upper_bound((const char*)address);
    if (next_allocation == state.pinned_allocations.begin()) {
        return false;
    }
    const auto& [start, bytes] = *--next_allocation;
    return address < start + bytes;
}

// The range must be allocated when the operation runs, and not only when it is enqueued.
static Operation build_memory_access(const void* address, size_t bytes, Operation access) {
    return [=, device = get_current_device()] {
        select_device_memory(device);
        return is_allocated(address, bytes) ? access()
                                            : report_error(INVALID_VALUE, "a copy is outside every allocation");
    };
}

Operation build_fill(void* destination, unsigned char value, size_t bytes) {
    return build_memory_access(destination, bytes, [=] { return memset(destination, value, bytes), SUCCESS; });
}

Operation build_copy_to_device(void* destination, const void* source, size_t bytes) {
    return build_memory_access(destination, bytes, [=] {
        if (!is_allocated(source, bytes) && !(is_pinned(source) && is_pinned((char*)source + bytes - 1))) {
            return report_error(INVALID_VALUE, "the source of a copy is outside every allocation");
        }
        return memcpy(destination, source, bytes), SUCCESS;
    });
}

}  // namespace emulator

using namespace emulator;

namespace {

void count_upload(size_t bytes) {
    trace_event("upload " + std::to_string(bytes));
    add_count(UPLOADS);
    add_count(UPLOADED_BYTES, bytes);
}

}  // namespace

extern "C" {

Status cuMemAlloc_v2(void** address, size_t bytes) {
    REQUIRE_CONTEXT;
    CHECK_UNSAFE_CALL;
    if (!bytes) {
        return report_error(INVALID_VALUE, "the allocation size is 0");
    }
    auto& bytes_in_use = state.contexts[get_current_device()].bytes_in_use;
    select_device_memory(get_current_device());
    if (bytes_in_use + bytes > (size_t)get_setting("EMULATOR_MEMORY", 8L << 30) ||
        !(*address = allocate_memory(bytes))) {
        return OUT_OF_MEMORY;
    }
    trace_event("allocation");
    add_count(ALLOCATIONS);
    bytes_in_use += bytes;
    return SUCCESS;
}

// The driver may synchronise when it frees, so that counts as a wait. It need not, so no stream is run.
Status cuMemFree_v2(void* address) {
    REQUIRE_CONTEXT;
    CHECK_UNSAFE_CALL;
    add_count(WAITS);
    select_device_memory(get_current_device());
    const size_t bytes = free_memory(address);
    if (!bytes) {
        return report_error(INVALID_VALUE, "the address to free is not allocated");
    }
    state.contexts[get_current_device()].bytes_in_use -= bytes;
    return SUCCESS;
}

Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
    REQUIRE_CONTEXT;
    *total_bytes = get_setting("EMULATOR_MEMORY", 8L << 30);
    *free_bytes = *total_bytes - state.contexts[get_current_device()].bytes_in_use;
    return SUCCESS;
}

Status cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    REQUIRE_CONTEXT;
    CHECK_UNSAFE_CALL;
    add_count(ALLOCATIONS);
    const std::lock_guard guard(state.mutex);
    if (posix_memalign(address, 4096, bytes)) {
        return OUT_OF_MEMORY;
    }
    state.pinned_allocations[(char*)*address] = bytes;
    return SUCCESS;
}

Status cuMemFreeHost(void* address) {
    REQUIRE_CONTEXT;
    CHECK_UNSAFE_CALL;
    add_count(WAITS);
    const std::lock_guard guard(state.mutex);
    if (!state.pinned_allocations.erase((char*)address)) {
        return INVALID_VALUE;
    }
    free(address);
    return SUCCESS;
}

// Attribute 2 is the memory type: 1 for pinned memory, 2 for device memory, and otherwise 0.
Status cuPointerGetAttributes(unsigned count, const int* attributes, unsigned** values, const void* address) {
    REQUIRE_CONTEXT;
    if (count != 1 || attributes[0] != 2) {
        return INVALID_VALUE;
    }
    select_device_memory(get_current_device());
    *values[0] = is_pinned(address) ? 1 : 2 * is_allocated(address, 1);
    return SUCCESS;
}

// Pinned memory is read when the copy runs, and pageable memory when it is enqueued.
Status cuMemcpyHtoDAsync_v2(void* destination, const char* source, size_t bytes, Stream* handle) {
    REQUIRE_STREAM;
    count_upload(bytes);
    if (is_pinned(source)) {
        return submit_operation(*stream, build_copy_to_device(destination, source, bytes));
    }
    REJECT_IF_CAPTURING;
    const auto staged = std::make_shared<std::vector<char>>(source, source + bytes);
    return stream->enqueue_operation(
        build_memory_access(destination, bytes, [=] { return memcpy(destination, staged->data(), bytes), SUCCESS; }));
}

// Only copies to device memory are emulated.
Status cuMemcpyAsync(void* destination, const void* source, size_t bytes, Stream* handle) {
    REQUIRE_STREAM;
    if (is_pinned(source)) {
        count_upload(bytes);
    }
    return submit_operation(*stream, build_copy_to_device(destination, source, bytes));
}

// A copy to pageable memory may block, so it counts as a wait. It need not, so the stream is not run.
Status cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t bytes, Stream* handle) {
    REQUIRE_STREAM;
    trace_event("download " + std::to_string(bytes));
    add_count(DOWNLOADED_BYTES, bytes);
    if (!is_pinned(destination)) {
        REJECT_IF_CAPTURING;
        add_count(WAITS);
    }
    return submit_operation(
        *stream, build_memory_access(source, bytes, [=] { return memcpy(destination, source, bytes), SUCCESS; }));
}

Status cuMemsetD8Async(void* destination, unsigned char value, size_t bytes, Stream* handle) {
    REQUIRE_STREAM;
    return submit_operation(*stream, build_fill(destination, value, bytes));
}
}
