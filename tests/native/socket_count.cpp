// How many sockets a stream ends up with, on links of known limits.
#include "net/socket_count.h"

#include "require.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

// Rates are in GB/s. The stream runs out of work after each request, and gets at most `num_granted` sockets.
i64 settled_count(double socket_rate, double link_rate, i64 request_mib, i64 num_granted = 100) {
    SocketCount count;
    double now = 0;
    for (i64 moved_mib = 1; moved_mib <= 10'000; moved_mib++) {
        const i64 num_sockets = std::min(count.wanted(), num_granted);
        now += MiB / 1e9 / std::min(num_sockets * socket_rate, link_rate);
        count.count(MiB, num_sockets, now);
        if (moved_mib % request_mib) continue;
        count.pause();
        now += 1;
    }
    return count.wanted();
}

void expect(const char* name, i64 count, i64 expected) {
    run_test(name, [&] { require(count == expected, "it wants ", count, " sockets, not ", expected); });
}

}  // namespace

int main() {
    expect("a full link stops at its first trial", settled_count(1, 1, 1024), 2);
    expect("it stops at the first doubling that did not pay", settled_count(1, 2.5, 1024), 4);
    expect("capped flows get all that there are", settled_count(0.6, 50, 1024), 8);
    expect("small requests get no trial, however slow the link", settled_count(0.01, 50, 8), 1);
    expect("nor do requests that one socket moves in a moment", settled_count(5, 50, 64), 1);
    expect("it asks for no more once one was declined", settled_count(1, 50, 1024, 1), 2);
}
