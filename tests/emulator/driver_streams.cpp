// Streams and events.
#include "driver.h"

namespace emulator {

std::shared_ptr<Stream> find_stream(Stream* handle) {
    const std::lock_guard guard(state.mutex);
    const int device = get_current_device();
    if ((uintptr_t)handle <= 1) {
        auto& stream = state.contexts[device].default_stream;
        return stream ? stream : stream = std::make_shared<Stream>(device);
    }
    const auto entry = state.streams.find(handle);
    return entry != state.streams.end() && handle->device == device ? entry->second : nullptr;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// No stream synchronises implicitly with the default stream.
Status cuStreamCreate(Stream** handle, unsigned) {
    REQUIRE_CONTEXT;
    const auto stream = std::make_shared<Stream>(get_current_device());
    const std::lock_guard guard(state.mutex);
    state.streams[*handle = stream.get()] = stream;
    return SUCCESS;
}

Status cuStreamSynchronize(Stream* handle) {
    REQUIRE_STREAM;
    REJECT_IF_CAPTURING;
    CHECK_UNSAFE_CALL;
    trace_event("wait");
    add_count(WAITS);
    return stream->run_all();
}

Status cuStreamDestroy_v2(Stream* handle) {
    REQUIRE_STREAM;
    stream->run_all();
    const std::lock_guard guard(state.mutex);
    return state.streams.erase(handle) ? SUCCESS : INVALID_HANDLE;
}

Status cuEventCreate(Event** event, unsigned) {
    REQUIRE_CONTEXT;
    *event = new Event;
    return SUCCESS;
}

Status cuEventDestroy_v2(Event* event) {
    delete event;
    return SUCCESS;
}

// Events inside a capture, which fork it, are not emulated.
Status cuEventRecord(Event* event, Stream* handle) {
    REQUIRE_STREAM;
    REJECT_IF_CAPTURING;
    *event = {stream, stream->get_enqueued_count()};
    return SUCCESS;
}

Status cuEventQuery(Event* event) {
    CHECK_UNSAFE_CALL;
    return event->stream ? event->stream->query_prefix(event->operation_count) : SUCCESS;
}

Status cuEventSynchronize(Event* event) {
    CHECK_UNSAFE_CALL;
    trace_event("wait");
    add_count(WAITS);
    return event->run_prefix();
}

Status cuStreamWaitEvent(Stream* handle, Event* event, unsigned) {
    REQUIRE_STREAM;
    REJECT_IF_CAPTURING;
    return event->stream == stream ? SUCCESS
                                   : stream->enqueue_operation([event = *event] { return event.run_prefix(); });
}
}
