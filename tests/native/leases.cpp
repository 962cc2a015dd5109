// What the sender's state machine remembers, and for how long, on a clock that the test sets.
#include "cache.h"
#include "protocol/send_state.h"
#include "require.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

constexpr double kTimeoutS = 10;

struct Clockwork : Environment {
    double now() const override { return time; }
    void send(ConnectionId, const Message&) override {}
    void disconnect(ConnectionId, const Fault&) override {}
    void emit(Event event) override { warnings.push_back(std::get<event::Log>(event).text); }
    void end(const TransferPtr& transfer) override { ended.push_back(transfer->id); }

    void post(const std::string& id, double keep_s = 0) {
        const auto transfer = std::make_shared<Transfer>();
        transfer->id = id;
        auto readiness = std::make_unique<Readiness>(layout, Terms{1, {}, {}, {}, false, keep_s});
        const Progress progress = readiness->begin({Words{0}}, {}, false);
        machine.post(transfer, std::move(readiness), progress, 0);
    }

    void tick_at(double then) {
        time = then;
        machine.tick();
    }

    double time = 0;
    std::vector<std::string> ended, warnings;
    const Layout layout = Cache{0, 1, 1, 1}.layout();
    ReceiverConnection receiver{{"receiver", "claimant", 0, 1, {}, "receiver"}, 0, nullptr};
    SendStateMachine machine{*this, {0, kTimeoutS, 9, true, true}};
};

using Ids = std::vector<std::string>;

void renewing_one_lease_does_not_shield_a_later_one() {
    Clockwork rank;
    rank.post("a");
    rank.time = 1;
    rank.post("b");
    rank.machine.ask(rank.receiver, {"a", 0, true, false, {}});
    for (int now = 2; now < 50; now++) {
        rank.machine.renew(rank.receiver, "a");
        rank.tick_at(now);
        require(rank.ended == (now >= 11 ? Ids{"b"} : Ids{}), "the wrong requests have ended at ", now, " s");
    }
}

void a_lease_lasts_as_long_on_any_clock() {
    for (const double start : {0.0, 86400.0}) {
        Clockwork rank;
        rank.time = start;
        rank.post("r");
        rank.time = start + 5;
        rank.machine.ask(rank.receiver, {"r", 0, true, false, {}});
        rank.tick_at(start + 14.9);
        require(rank.ended.empty(), "it ended early on a clock that began at ", start);
        rank.tick_at(start + 15);
        require(rank.ended == Ids{"r"}, "it did not end on a clock that began at ", start);
    }
}

void a_kept_offer_outlasts_its_lease_only_while_nobody_has_asked() {
    Clockwork rank;
    rank.post("unasked", 25);
    rank.post("asked", 25);
    rank.machine.ask(rank.receiver, {"asked", 0, false, false, {}});
    rank.tick_at(10);
    rank.tick_at(20);
    require(rank.ended == Ids{"asked"}, "the wrong requests have ended within keep_s");
    rank.tick_at(30);
    require(rank.ended == Ids{"asked", "unasked"}, "an offer has outlasted keep_s by more than a lease");
}

// A send that comes after an Abort ends at once, unless the Abort has been forgotten.
void over_the_limit_the_oldest_outcomes_go_first_with_a_warning() {
    Clockwork rank;
    for (size_t n = 0; n < kMaxOutcomes + 2; n++) rank.machine.abort(rank.receiver, {text(n), {"Gone", ""}});
    rank.tick_at(1);
    for (const char* id : {"0", "1", "2", "3"}) rank.post(id);
    require(rank.ended == Ids{"2", "3"}, "other outcomes than the two oldest were forgotten");
    require(length(rank.warnings) == 1 && rank.warnings[0].find("forgotten early") != std::string::npos, "no warning");
}

}  // namespace

int main() {
    run_test("renewing one lease does not shield a later one", renewing_one_lease_does_not_shield_a_later_one);
    run_test("a lease lasts as long on any clock", a_lease_lasts_as_long_on_any_clock);
    run_test("a kept offer outlasts its lease", a_kept_offer_outlasts_its_lease_only_while_nobody_has_asked);
    run_test("over the limit the oldest outcomes go first", over_the_limit_the_oldest_outcomes_go_first_with_a_warning);
}
