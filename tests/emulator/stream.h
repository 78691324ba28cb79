// Emulated streams, events and graphs. A stream executes nothing until the host, or a stream that the host waits for,
// needs its work. So a missing synchronisation reads stale data. Any thread may use any stream.
#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace emulator {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901
};

typedef std::function<Status()> Operation;

// A linear chain of operations. Its user objects are destroyed with its last copy or launch.
struct Graph {
    std::vector<Operation> operations;
    std::vector<std::shared_ptr<void>> user_objects;
    // Why the last node cannot be cooperative, or null if it can.
    const char* cooperative_error = nullptr;
};

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
    Graph* graph;
    CaptureMode mode;
    std::thread::id thread;
    bool is_invalidated = false;
};

class Stream {
   public:
    const int device;

    explicit Stream(int device) : device(device) {}

    Status enqueue_operation(Operation operation) {
        const std::lock_guard guard(mutex);
        operations.push_back(std::move(operation));
        enqueued_count++;
        return status;
    }

    size_t get_enqueued_count() {
        const std::lock_guard guard(mutex);
        return enqueued_count;
    }

    Status query_prefix(size_t count) {
        const std::lock_guard guard(mutex);
        return completed_count < count ? NOT_READY : status;
    }

    // Runs the first `count` operations. None runs under the lock, because it may wait for another stream.
    Status run_prefix(size_t count) {
        std::unique_lock lock(mutex);
        while (completed_count < count) {
            if (is_running) {
                has_progressed.wait(lock);
                continue;
            }
            Operation operation = std::move(operations.front());
            operations.pop_front();
            Status result = status;
            is_running = true;
            lock.unlock();
            result = result ? result : operation();
            operation = nullptr;
            lock.lock();
            status = result;
            is_running = false;
            completed_count++;
            has_progressed.notify_all();
        }
        return status;
    }

    Status run_all() { return run_prefix(get_enqueued_count()); }

   private:
    std::mutex mutex;
    std::condition_variable has_progressed;
    std::deque<Operation> operations;
    size_t enqueued_count = 0, completed_count = 0;
    bool is_running = false;
    Status status = SUCCESS;
};

// The prefix of a stream that precedes the last record. `stream` is null before the first.
struct Event {
    std::shared_ptr<Stream> stream;
    size_t operation_count = 0;

    Status run_prefix() const { return stream ? stream->run_prefix(operation_count) : SUCCESS; }
};

}  // namespace emulator
