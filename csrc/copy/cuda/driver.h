// The few calls of the CUDA driver that the core makes. Thread-safe.
#pragma once

#include "library.h"

namespace kvferry::cuda {

using Handle = void*;  // of a context, a stream, an event or a kernel

constexpr int kNotReady = 600;

struct Driver : Library {
    Driver() : Library("libcuda.so.1") {}

    Function<unsigned> init{*this, "cuInit"};
    Function<int, const char**> error_name{*this, "cuGetErrorName"};
    Function<int*, int> device_get{*this, "cuDeviceGet"};
    Function<Handle*, int> retain_context{*this, "cuDevicePrimaryCtxRetain"};
    Function<Handle> push_context{*this, "cuCtxPushCurrent_v2"};
    Function<Handle*> pop_context{*this, "cuCtxPopCurrent_v2"};
    Function<int*> exchange_capture_mode{*this, "cuThreadExchangeStreamCaptureMode"};
    Function<int*, int*> priority_range{*this, "cuCtxGetStreamPriorityRange"};
    Function<Handle*, unsigned, int> stream_create{*this, "cuStreamCreateWithPriority"};
    Function<Handle, int*> stream_is_capturing{*this, "cuStreamIsCapturing"};
    Function<Handle> stream_query{*this, "cuStreamQuery"};
    Function<Handle> stream_synchronize{*this, "cuStreamSynchronize"};
    Function<Handle> stream_destroy{*this, "cuStreamDestroy_v2"};
    Function<Handle*, unsigned> event_create{*this, "cuEventCreate"};
    Function<Handle, Handle> event_record{*this, "cuEventRecord"};
    Function<Handle> event_query{*this, "cuEventQuery"};
    Function<i64*, size_t> alloc{*this, "cuMemAlloc_v2"};
    Function<i64> free{*this, "cuMemFree_v2"};
    Function<void**, size_t> alloc_host{*this, "cuMemAllocHost_v2"};
    Function<void*> free_host{*this, "cuMemFreeHost"};
    Function<i64, unsigned char, size_t, Handle> fill{*this, "cuMemsetD8Async"};
    Function<i64, const void*, size_t, Handle> upload{*this, "cuMemcpyHtoDAsync_v2"};
    Function<i64, i64, size_t, Handle> copy{*this, "cuMemcpyAsync"};
    Function<void*, int, i64> pointer_attribute{*this, "cuPointerGetAttribute"};
    Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**>
        launch{*this, "cuLaunchKernel"};
};

// Loads the driver on first use. Throws Fault if there is none.
const Driver& driver();

std::string status_name(int status);

// Throws Fault if the call fails.
template <typename Function, typename... Arguments>
void call(const Function& function, Arguments... arguments) {
    const int status = function(arguments...);
    if (status) throw fault("BackendError", function.name, " failed with ", status_name(status));
}

// While it lives, this thread has the GPU's primary context, the one that frameworks use, and its calls neither break
// another thread's graph capture nor fail because of it. Afterwards the thread is as it was.
class Scope {
public:
    explicit Scope(i64 ordinal);
    Scope(const Scope&) = delete;
    ~Scope();

private:
    int capture_mode_;
};

// Marks the work that was queued on a stream. Events are reused, since making one costs more than recording it.
class Event {
public:
    // Call it within a Scope of this GPU.
    Event(i64 ordinal, Handle stream);
    Event(Event&& other) noexcept : ordinal_(other.ordinal_), handle_(std::exchange(other.handle_, nullptr)) {}
    ~Event();

    // Throws Fault if the work failed. Call it within a Scope of this GPU.
    bool passed() const;

private:
    explicit Event(i64 ordinal);

    i64 ordinal_;
    Handle handle_ = nullptr;
};

}  // namespace kvferry::cuda
