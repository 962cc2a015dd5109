// Three whole Cores, called from several threads at once. It is meant to run under the sanitizers.
#include <future>

#include "threads/exchange.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

constexpr i64 kNodes = 3;
constexpr i64 kCallers = 4;
constexpr i64 kRequestsPerCaller = 20;
constexpr i64 kCellBytes =
    32 * KiB;  // a request is from 64 KiB, which is copied at once, to two slices of a thread pool

#if __has_feature(thread_sanitizer)
constexpr bool kSeesRaces = true;
#else
constexpr bool kSeesRaces = false;
#endif

constexpr LinkKind kLinkKinds[] = {
    {"mapped", false, false, false, false},
    {"mapped, with checksums", false, false, false, true},
    {"mapped ring", false, true, false, false},
    {"pushed", true, false, false, false},
    {"pushed into a ring, with checksums", true, false, true, true},
    {"pushed from ring to ring", true, true, true, false},
    {"pushed on three sockets", true, false, false, false, 3},
    {"pushed into a ring on three sockets", true, false, true, false, 3},
};

enum class Trouble { kNone, kCancels, kClose };

// A stream may still read a slot that was released, and a sum may still read the blocks of a receive that has failed.
bool races_by_design(const LinkKind& link, Trouble trouble) {
    return (link.pushed && link.send_ring) || (link.checksums && trouble != Trouble::kNone);
}

void pause_briefly(Random& random) { std::this_thread::sleep_for(std::chrono::microseconds(random.below(3000))); }

void begin(Exchange& exchange, Random& random) {
    const bool streaming = random.chance(0.3);
    const bool receiver_first = random.chance(0.5);
    if (receiver_first) exchange.receive();
    exchange.send(streaming);
    if (!receiver_first) exchange.receive();
    for (i64 ready = 0; streaming && ready < exchange.num_tokens;) {
        ready = std::min(ready + 1 + random.below(16), exchange.num_tokens);
        exchange.advance(ready);
    }
}

// Node 0 is the one that may close.
void call(Nodes& nodes, i64 caller, Trouble trouble) {
    Random random(caller);
    for (i64 n = 0; n < kRequestsPerCaller; n++) {
        const Words pair = random.shuffled(kNodes);
        Node& sender = nodes[pair[0]];
        Node& receiver = nodes[pair[1]];
        const i64 num_tokens = 1 + random.below(random.pick<i64>({2, kMaxBlocks * kRows}));
        Exchange exchange(sender, receiver, text("request ", n, " of caller ", caller), caller, num_tokens, random);
        bool may_fail = trouble == Trouble::kClose && pair[2] != 0;
        try {
            begin(exchange, random);
        } catch (const Fault& why) {
            require(may_fail && why.kind == "UsageError", "a call raised ", why.kind, ": ", why.text);
        }
        if (trouble == Trouble::kCancels && random.chance(0.5)) {
            may_fail = true;
            pause_briefly(random);
            random.chance(0.5) ? sender.core().cancel(exchange.out) : receiver.core().cancel(exchange.in);
        }
        if (trouble == Trouble::kClose && caller == 0 && n == kRequestsPerCaller / 2) {
            nodes[0].core().close(fault("PeerLostError", "it has closed"));
        }
        if (!may_fail) {
            exchange.must_be_done();
            continue;
        }
        if (exchange.in) exchange.wait_for_receive();
        if (exchange.out && trouble == Trouble::kClose) sender.core().cancel(exchange.out);  // it may have no receiver
        exchange.finish();
    }
}

void run_callers(const LinkKind& link, Trouble trouble) {
    const double spin_s = trouble == Trouble::kCancels ? 100e-6 : 0;
    Nodes nodes(kNodes, {link, kCellBytes, 192 * KiB, (1 + kCallers) * kMaxBlocks, 60, spin_s});
    std::vector<std::future<void>> callers;
    for (i64 n = 0; n < kCallers; n++)
        callers.push_back(std::async(std::launch::async, call, std::ref(nodes), n, trouble));
    for (std::future<void>& caller : callers) caller.get();
    for (Node& node : nodes) require(!node.core().in_flight(), "node ", node.number, " still counts a transfer");
}

}  // namespace

int main() {
    const std::pair<Trouble, const char*> troubles[] = {
        {Trouble::kNone, "no faults"}, {Trouble::kCancels, "cancels"}, {Trouble::kClose, "a node closes"}};
    for (const LinkKind& link : kLinkKinds) {
        for (const auto& trouble : troubles) {
            if (kSeesRaces && races_by_design(link, trouble.first)) continue;
            run_test(text(link.name, ": ", trouble.second), [&] { run_callers(link, trouble.first); });
        }
    }
}
