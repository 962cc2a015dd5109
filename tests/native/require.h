// How the core's tests fail.
#pragma once

#include <stdexcept>

#include "common.h"

namespace kvferry::testing {

// The core catches Fault and std::bad_alloc, so this passes through it.
struct BrokenPromise : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <typename... Pieces>
void require(bool holds, const Pieces&... otherwise) {
    if (!holds) throw BrokenPromise(text(otherwise...));
}

// Runs one test and prints its name. A failure ends the program.
template <typename Test>
void run_test(const std::string& name, Test test) {
    try {
        test();
        std::printf("ok      %s\n", name.c_str());
        std::fflush(stdout);
        return;
    } catch (const BrokenPromise& broken) {
        std::printf("FAILED  %s: %s\n", name.c_str(), broken.what());
    } catch (const Fault& why) {
        std::printf("FAILED  %s: %s: %s\n", name.c_str(), why.kind.c_str(), why.text.c_str());
    }
    std::exit(1);
}

}  // namespace kvferry::testing
