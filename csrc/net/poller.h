// What the progress thread waits on: its sockets, and a wake-up from any other thread.
#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <atomic>

#include "system.h"

namespace kvferry {

class Poller {
public:
    static constexpr int kMaxReady = 64;

    Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC)), wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
        watch(EPOLL_CTL_ADD, wakeup_.get(), kWakeup, false);
    }

    // Connections are numbered from 1. Throws Fault.
    void watch(int operation, int fd, ConnectionId connection, bool writable) {
        epoll_event wanted{};
        wanted.events = writable ? EPOLLIN | EPOLLOUT : EPOLLIN;
        wanted.data.u64 = connection;
        if (epoll_ctl(epoll_.get(), operation, fd, &wanted) && operation != EPOLL_CTL_DEL) {
            throw fault("BusyError", "cannot watch a socket: ", error_text(errno));
        }
    }

    // From any thread. It makes a system call only if the progress thread is asleep.
    void wake() {
        woken_ = true;
        if (asleep_.exchange(false)) eventfd_write(wakeup_.get(), 1);
    }

    bool is_asleep() const { return asleep_; }

    // Waits for `seconds` at most, spinning or asleep. Gives the number of `ready`, and whether anything happened.
    std::pair<int, bool> wait(epoll_event* ready, double seconds, bool spin) {
        const int count = spin ? spin_for(ready, seconds) : sleep_for(ready, seconds);
        const auto is_wakeup = [](const epoll_event& each) { return each.data.u64 == kWakeup; };
        const int num_sockets = static_cast<int>(std::remove_if(ready, ready + count, is_wakeup) - ready);
        eventfd_t ignored;
        if (num_sockets < count) eventfd_read(wakeup_.get(), &ignored);
        return {num_sockets, woken_.exchange(false) || num_sockets};
    }

    // Once the progress thread has ended.
    void close() {
        epoll_.close();
        wakeup_.close();
    }

private:
    static constexpr std::uint64_t kWakeup = 0;

    int look(epoll_event* ready, int timeout_ms = 0) {
        return std::max(0, epoll_wait(epoll_.get(), ready, kMaxReady, timeout_ms));
    }

    int spin_for(epoll_event* ready, double seconds) {
        for (const double end = monotonic() + seconds;; sched_yield()) {
            const int count = look(ready);
            if (count || woken_ || monotonic() >= end) return count;
        }
    }

    int sleep_for(epoll_event* ready, double seconds) {
        asleep_ = true;
        int count = 0;
        if (woken_) {
            count = look(ready);
        } else if (seconds > 1e-3) {
            count = look(ready, static_cast<int>(seconds * 1e3) + 1);
        } else {  // epoll counts in milliseconds
            pollfd readable{epoll_.get(), POLLIN, 0};
            const timespec limit = as_timespec(seconds);
            if (ppoll(&readable, 1, &limit, nullptr) > 0) count = look(ready);
        }
        asleep_ = false;
        return count;
    }

    Descriptor epoll_, wakeup_;
    std::atomic<bool> woken_{false}, asleep_{false};
};

}  // namespace kvferry
