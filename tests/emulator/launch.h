// The emulated GPU's interface to the emulated driver.
#pragma once
#include <string>

#include "machine.h"

namespace emulator {

// Runs a grid, and returns its first error message, or an empty string.
std::string launch_grid(const KernelEntry& entry, Dim3 grid, size_t shared_bytes, const void* args);

}  // namespace emulator
