// Descriptors, threads and the clock.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <exception>
#include <system_error>
#include <thread>

#include "common.h"

namespace kvferry {

inline double monotonic() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline timespec as_timespec(double seconds) {
    const auto nanoseconds = static_cast<i64>(std::max(seconds, 0.0) * 1e9);
    return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

inline std::string error_text(int number) { return std::generic_category().message(number); }

// Owns a file descriptor.
class Descriptor {
public:
    // Takes the result of a system call. Throws Fault if that failed.
    explicit Descriptor(int fd) : fd_(fd) {
        if (fd < 0) throw fault("BusyError", "cannot make a descriptor: ", error_text(errno));
    }
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { close(); }

    int get() const { return fd_; }

    void close() {
        if (fd_ >= 0) ::close(fd_);
        fd_ = -1;
    }

private:
    int fd_;
};

// A thread's first exception allocates its thread-local state, and the C library aborts if it cannot. So do it early.
inline void prepare_for_exceptions() { [[maybe_unused]] const volatile int count = std::uncaught_exceptions(); }

// A thread that gets a cached stack still needs some memory of its own.
inline void require_room_for_thread() {
    void* room = mmap(nullptr, MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) throw fault("BusyError", "cannot start a thread: ", error_text(errno));
    munmap(room, MiB);
}

// Starts a thread that takes no signals, which are the engine's. Throws Fault at the limit on threads or memory.
template <typename Work>
std::thread start_thread(const char* name, Work work) {
    struct SignalsBlocked {
        SignalsBlocked() {
            sigset_t all;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &before);
        }
        ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
        sigset_t before;
    } blocked;
    require_room_for_thread();
    try {
        return std::thread([name, work] {
            prepare_for_exceptions();
            pthread_setname_np(pthread_self(), name);
            work();
        });
    } catch (const std::system_error& error) {
        throw fault("BusyError", "cannot start a thread: ", error.what());
    }
}

// A batch thread does not preempt the thread that woke it, which may be the engine's.
inline void become_batch_thread() {
    sched_param none{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
}

// How long to sleep between looks at work that has no descriptor: a small share of the time that it has taken.
inline double nap_after(double waited_s) { return std::clamp(waited_s / 32, 10e-6, 1e-3); }

}  // namespace kvferry
