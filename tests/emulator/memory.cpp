// Emulated device memory, with a guard zone after each allocation.
#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

namespace emulator {
namespace {

constexpr size_t PAGE_BYTES = 4096;

char* reserve_address_space(size_t bytes) {
    return (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// One device's memory. See `HeapRange`.
struct Heap {
    char* const base = reserve_address_space(HEAP_BYTES);
    char* const shadow = reserve_address_space(HEAP_BYTES / GRANULE_BYTES);
    std::mutex mutex;
    std::map<void*, size_t> sizes;
    size_t used_bytes = PAGE_BYTES;
};

// Never destroyed, because other threads may free memory while the process exits.
Heap* const heaps = new Heap[MAX_DEVICE_COUNT];
[[gnu::tls_model("initial-exec")]] thread_local int selected_device;

}  // namespace

__thread HeapRange selected_heap;

void select_device_memory(int device) {
    selected_device = device;
    selected_heap = {heaps[device].base, heaps[device].shadow};
}

void* allocate_memory(size_t bytes) {
    auto& [heap, shadow, mutex, sizes, used_bytes] = heaps[selected_device];
    const std::lock_guard guard(mutex);
    if (bytes > HEAP_BYTES - used_bytes - 2 * PAGE_BYTES) {
        return nullptr;
    }
    char* start = heap + used_bytes;
    memset(start, 0xff, bytes);
    memset(shadow + used_bytes / GRANULE_BYTES, GRANULE_BYTES, bytes / GRANULE_BYTES);
    shadow[(used_bytes + bytes) / GRANULE_BYTES] = bytes % GRANULE_BYTES;
    used_bytes += (bytes / PAGE_BYTES + 2) * PAGE_BYTES;
    sizes[start] = bytes;
    return start;
}

size_t free_memory(void* address) {
    auto& [heap, shadow, mutex, sizes, used_bytes] = heaps[selected_device];
    const std::lock_guard guard(mutex);
    const auto entry = sizes.extract(address);
    if (!entry) {
        return 0;
    }
    memset(shadow + ((char*)address - heap) / GRANULE_BYTES, 0, entry.mapped() / GRANULE_BYTES + 1);
    madvise(address, entry.mapped(), MADV_DONTNEED);
    return entry.mapped();
}

}  // namespace emulator
