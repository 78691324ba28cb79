// Stream capture, and the calls that it prohibits.
#include "driver.h"

namespace emulator {

static thread_local CaptureMode thread_capture_mode = GLOBAL;

Status reject_if_capturing(Stream* stream, const char* call) {
    const std::lock_guard guard(state.mutex);
    const auto entry = state.captures.find(stream);
    if (entry == state.captures.end()) {
        return SUCCESS;
    }
    entry->second.is_invalidated = true;
    return report_error(CAPTURE_UNSUPPORTED,
                        std::string(call) + " is not permitted on a stream that is being captured");
}

Status check_unsafe_call(const char* call) {
    const std::lock_guard guard(state.mutex);
    for (auto& [stream, capture] : state.captures) {
        const bool is_own = capture.thread == std::this_thread::get_id() && capture.mode != RELAXED;
        if ((is_own && thread_capture_mode != RELAXED) || (capture.mode == GLOBAL && thread_capture_mode == GLOBAL)) {
            capture.is_invalidated = true;
            return report_error(CAPTURE_UNSUPPORTED, std::string(call) + " is not permitted during a capture");
        }
    }
    return SUCCESS;
}

Status submit_operation(Stream& stream, Operation operation) {
    const std::lock_guard guard(state.mutex);
    const auto entry = state.captures.find(&stream);
    if (entry == state.captures.end()) {
        return stream.enqueue_operation(std::move(operation));
    }
    entry->second.graph->operations.push_back(std::move(operation));
    return entry->second.is_invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

Status cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    std::swap(*mode, thread_capture_mode);
    return SUCCESS;
}

Status cuStreamBeginCapture_v2(Stream* handle, CaptureMode mode) {
    REQUIRE_STREAM;
    if (stream.get() != handle) {
        return report_error(CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
    }
    const std::lock_guard guard(state.mutex);
    if (state.captures.contains(handle)) {
        return ILLEGAL_STATE;
    }
    state.captures[handle] = {new Graph, mode, std::this_thread::get_id()};
    return SUCCESS;
}

Status cuStreamEndCapture(Stream* handle, Graph** graph) {
    REQUIRE_STREAM;
    const auto entry = (std::lock_guard(state.mutex), state.captures.extract(handle));
    *graph = nullptr;
    if (!entry) {
        return ILLEGAL_STATE;
    }
    if (entry.mapped().is_invalidated) {
        delete entry.mapped().graph;
        return CAPTURE_INVALIDATED;
    }
    *graph = entry.mapped().graph;
    return SUCCESS;
}

// The status is 0 without a capture, 1 during one, and 2 once that is invalidated. Of the optional outputs, only
// `graph` is emulated.
Status cuStreamGetCaptureInfo_v3(Stream* handle, int* status, void*, Graph** graph, void*, void*, void*) {
    REQUIRE_STREAM;
    const std::lock_guard guard(state.mutex);
    const auto entry = state.captures.find(handle);
    *status = entry == state.captures.end() ? 0 : 1 + entry->second.is_invalidated;
    if (graph && *status == 1) {
        *graph = entry->second.graph;
    }
    return SUCCESS;
}

Status cuStreamIsCapturing(Stream* handle, int* status) {
    return cuStreamGetCaptureInfo_v3(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
}
