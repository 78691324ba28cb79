// Emulated device memory.
#pragma once
#include <cstddef>
#include <cstdint>

namespace emulator {

constexpr int MAX_DEVICE_COUNT = 4;
constexpr size_t HEAP_BYTES = 1ULL << 37;
constexpr size_t GRANULE_BYTES = 16;

// One device's address range. `shadow` has the number of addressable bytes in each granule of `base`.
struct HeapRange {
    char *base, *shadow;
};
[[gnu::tls_model("initial-exec")]] extern __thread HeapRange selected_heap;

// Selects the device whose memory this thread allocates, frees and accesses. Another device's addresses are invalid.
void select_device_memory(int device);

// New bytes read as NaN, and no address is reused. `free_memory` returns the size, or 0 if unallocated.
void* allocate_memory(size_t bytes);
size_t free_memory(void* address);

inline bool is_allocated(const void* address, size_t bytes) {
    const size_t first = (uintptr_t)address - (uintptr_t)selected_heap.base;
    const size_t last = first + bytes - 1;
    if (first >= HEAP_BYTES || last >= HEAP_BYTES) {
        return false;
    }
    for (size_t granule = first / GRANULE_BYTES; granule < last / GRANULE_BYTES; granule++) {
        if (selected_heap.shadow[granule] != GRANULE_BYTES) {
            return false;
        }
    }
    return (size_t)selected_heap.shadow[last / GRANULE_BYTES] > last % GRANULE_BYTES;
}

}  // namespace emulator
