// Modules, occupancy and launches.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "driver.h"

namespace emulator {

constexpr size_t MAX_BLOCKS_PER_SM = 2;

// From sm_80 on, the system reserves 1 KiB of shared memory for each block.
static size_t count_blocks_per_sm(size_t shared_bytes) {
    const long capability = get_setting("EMULATOR_CAPABILITY", 90);
    const size_t kilobytes = capability == 75                            ? 64
                             : capability == 80                          ? 164
                             : capability == 90 || capability / 10 == 10 ? 228
                                                                         : 100;
    return std::min(MAX_BLOCKS_PER_SM,
                    1024 * kilobytes / std::max<size_t>(shared_bytes + (capability >= 80 ? 1024 : 0), 1));
}

const char* find_cooperative_error(const Launch& launch) {
    const size_t block_count = (size_t)launch.grid.x * launch.grid.y * launch.grid.z;
    return block_count > count_blocks_per_sm(launch.shared_bytes) * get_sm_count()
               ? "the blocks of a cooperative launch cannot all be resident"
               : nullptr;
}

Status build_launch(const Launch& launch, Operation& operation) {
    const auto [function, grid, block, shared_bytes, params, extra] = launch;
    auto reject_launch = [&](const char* reason) {
        return report_error(INVALID_VALUE, launch.function->name + ": " + reason);
    };
    if (function->device != get_current_device()) {
        return reject_launch("the kernel was loaded on another device");
    }
    if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) {
        return reject_launch("the grid is out of range");
    }
    if (block.x != 128 || block.y != 1 || block.z != 1) {
        return reject_launch("the block is not 128 threads");
    }
    if (shared_bytes > function->max_shared_bytes) {
        return reject_launch("too much shared memory");
    }
    if (params ? extra != nullptr : !extra || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4]) {
        return reject_launch("the arguments are not one buffer");
    }
    const char* args = (char*)(params ? params[0] : extra[1]);
    const size_t bytes = params ? function->entry->args_size : *(size_t*)extra[3];
    if (bytes != function->entry->args_size || bytes > 4096) {
        return reject_launch("the arguments have the wrong size");
    }
    operation = [launch, args = std::vector(args, args + bytes)] {
        select_device_memory(launch.function->device);
        const std::string error = launch_grid(*launch.function->entry, launch.grid, launch.shared_bytes, args.data());
        return error.empty() ? SUCCESS : report_error(LAUNCH_FAILED, launch.function->name + ": " + error);
    };
    return SUCCESS;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// An image is its length, and then a shared library.
Status cuModuleLoadData(void** module, const char* image) {
    REQUIRE_CONTEXT;
    ssize_t bytes;
    memcpy(&bytes, image, sizeof bytes);
    const int file = memfd_create("module", MFD_CLOEXEC);
    if (write(file, image + sizeof bytes, bytes) != bytes) {
        return INVALID_IMAGE;
    }
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    return *module ? SUCCESS : report_error(INVALID_IMAGE, dlerror());
}

Status cuModuleGetFunction(Function** function, void* module, const char* name) {
    REQUIRE_CONTEXT;
    const auto* entry = (const KernelEntry*)dlsym(module, (name + std::string("_entry")).c_str());
    if (!entry) {
        return NOT_FOUND;
    }
    *function = new Function{name, entry, get_current_device()};
    return SUCCESS;
}

// Attribute 8 is the dynamic shared memory limit. One block of that size must fit in an SM.
Status cuFuncSetAttribute(Function* function, int attribute, int value) {
    REQUIRE_CONTEXT;
    if (attribute != 8 || count_blocks_per_sm(value) == 0) {
        return INVALID_VALUE;
    }
    function->max_shared_bytes = value;
    return SUCCESS;
}

Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, Function* function, int, size_t shared_bytes) {
    REQUIRE_CONTEXT;
    *block_count = shared_bytes > function->max_shared_bytes ? 0 : count_blocks_per_sm(shared_bytes);
    return SUCCESS;
}

Status cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                      unsigned block_z, unsigned shared_bytes, Stream* handle, void** params, void** extra) {
    REQUIRE_STREAM;
    trace_event("launch " + function->name);
    add_count(KERNEL_LAUNCHES);
    Operation operation;
    RETURN_IF_FAILED(
        build_launch({function, {x, y, z}, {threads, block_y, block_z}, shared_bytes, params, extra}, operation));
    return submit_operation(*stream, std::move(operation));
}

Status cuLaunchCooperativeKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* handle,
                                 void** params) {
    if (const char* reason = find_cooperative_error({function, {x, y, z}, {}, shared_bytes})) {
        return report_error(COOPERATIVE_LAUNCH_TOO_LARGE, function->name + ": " + reason);
    }
    return cuLaunchKernel(function, x, y, z, threads, block_y, block_z, shared_bytes, handle, params, nullptr);
}
}
