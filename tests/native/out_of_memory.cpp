// Fails each allocation of one request in turn, on whichever thread of two whole Cores makes it.
//
// Every transfer must still end, none DONE with a wrong byte, and the next request on a new connection must work.
#include "threads/exchange.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

std::atomic<i64> allocations_left{-1};  // until the one that fails; negative for none

constexpr LinkKind kLinkKinds[] = {
    {"mapped, with checksums", false, false, false, true},
    {"mapped ring", false, true, false, false},
    {"pushed", true, false, false, false},
    {"pushed from ring to ring", true, true, true, false},
};
constexpr i64 kNumTokens = 6;
constexpr double kTimeoutS = 1;

// The caller's own allocations count only within this. False if a call ran out of memory.
bool begin_at_risk(Exchange& exchange) {
    bool begun = true;
    in_test_code = false;
    try {
        exchange.send(true);
        exchange.receive();
        exchange.advance(kNumTokens);
    } catch (const std::bad_alloc&) {
        begun = false;
    }
    in_test_code = true;
    return begun;
}

// False if the request has no such allocation.
bool fail_allocation(const LinkKind& link, i64 number) {
    Nodes nodes(2, {link, 16 * KiB, 128 * KiB, 2 * kMaxBlocks, kTimeoutS, 0});
    Random random(0);
    const auto exchange = [&](const char* id) {
        return Exchange(nodes[0], nodes[1], text(id, " allocation ", number), 0, kNumTokens, random);
    };
    const auto must_work = [](Exchange sound) {
        sound.send(false);
        sound.receive();
        sound.must_be_done();
    };
    must_work(exchange("before"));
    Exchange at_risk = exchange("with");
    allocations_left = number;
    if (!begin_at_risk(at_risk) && at_risk.out) nodes[0].core().cancel(at_risk.out);
    at_risk.finish();
    const bool failed = allocations_left.exchange(-1) < 0;
    nodes[1].hang_up_on(0);
    must_work(exchange("after"));
    return failed;
}

}  // namespace

void* operator new(size_t size) {
    if (!in_test_code && allocations_left-- == 0) throw std::bad_alloc();
    return std::malloc(size);
}
void* operator new(size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

int main() {
    in_test_code = true;
    for (const LinkKind& link : kLinkKinds) {
        run_test(link.name, [&] {
            i64 number = 0;
            while (fail_allocation(link, number)) number++;
            std::printf("%s allocations have failed in turn\n", text(number).c_str());
        });
    }
}
