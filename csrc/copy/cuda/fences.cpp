#include "copy/cuda/fences.h"

namespace kvferry::cuda {

std::optional<Event> fence_on(Stream stream) {
    const Scope scope(stream.ordinal);
    const auto handle = reinterpret_cast<Handle>(stream.handle);
    int capturing = 0;
    call(driver().stream_is_capturing, handle, &capturing);
    if (capturing) {
        throw fault("UsageError", "the stream is being captured into a CUDA graph, so its work is not running: ",
                    "make this call outside the capture, or give another `stream`");
    }
    const int status = driver().stream_query(handle);
    if (!status) return std::nullopt;
    if (status != kNotReady) throw fault("BackendError", "queued GPU work failed with ", status_name(status));
    return Event(stream.ordinal, handle);
}

bool Fences::poll() {
    for (auto entry = queues_.begin(); entry != queues_.end();) {
        std::deque<Watched>& queue = entry->second;
        while (!queue.empty()) {
            MaybeFault failure;
            try {
                const Scope scope(entry->first.ordinal);
                if (!queue.front().event.passed()) break;
            } catch (const Fault& raised) {
                failure = raised;
            }
            const Done done = std::move(queue.front().done);
            queue.pop_front();
            done(failure);
        }
        entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
    }
    return !queues_.empty();
}

}  // namespace kvferry::cuda
