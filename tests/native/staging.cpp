// How much a link has in flight, how a ring is shared, and which chunks run as one copy.
#include <deque>

#include "copy/job_group.h"
#include "require.h"
#include "staging/ring.h"
#include "staging/send_window.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

constexpr i64 kChunk = 4 * MiB;
constexpr i64 kAddress = 4096;

// A sender with no end of chunks, on a wire that carries one at a time.
struct ModelLink {
    double rate;  // bytes a second
    double round_trip_s;
    i64 max_joined = 1;

    SendWindow window{kChunk, 0.002};
    std::deque<std::pair<double, double>> in_flight{};  // when each was packed, and when it will be released
    double now = 0;
    double wire_free_at = 0;
    i64 num_bursts = 0;

    // The share of the wire's rate that it reaches over this many chunks.
    double run(i64 num_chunks) {
        const double began = now;
        for (i64 n = 0; n < num_chunks; n++) {
            fill();
            const auto [packed_at, released_at] = in_flight.front();
            in_flight.pop_front();
            now = released_at;
            window.adapt(kChunk, now - packed_at);
            window.remove(kChunk);
        }
        return num_chunks * kChunk / rate / (now - began);
    }

    void fill() {
        if (window.has_room()) num_bursts++;
        while (window.has_room()) {
            window.add(kChunk);
            wire_free_at = std::max(now, wire_free_at) + kChunk / rate;
            in_flight.emplace_back(now, wire_free_at + round_trip_s);
        }
        window.pause(max_joined);
    }
};

void a_window_fills_a_long_link() {
    ModelLink link{5e9, 0.03};
    link.run(200);
    const double share = link.run(1000);
    require(share > 0.98, "it reached ", share, " of the rate");
}

void a_window_shrinks_when_its_link_slows_down() {
    ModelLink link{50e9, 0.001};
    link.run(500);
    require(length(link.in_flight) > 16, "it never grew");
    link.rate = 1e8;
    link.run(500);
    require(length(link.in_flight) <= kMinWindowChunks, link.in_flight.size(), " chunks are still queued");
}

void chunks_are_packed_in_bursts_and_the_wire_stays_busy() {
    ModelLink link{100e9, 20e-6, JobGroup::kMaxJobs};
    link.run(500);
    link.num_bursts = 0;
    const double share = link.run(800);
    require(share > 0.98, "it reached ", share, " of the rate");
    require(link.num_bursts <= 800 / JobGroup::kMaxJobs + 1, "it packed ", link.num_bursts, " times");
}

// Takes every slot that it is given.
struct GreedyUser : RingUser {
    GreedyUser(Ring& in, bool gives) : ring(in), gives_back(gives) { resume(); }

    void resume() override {
        while (const std::optional<Slot> slot = ring.acquire(*this)) slots.push_back(slot->address);
    }
    bool can_give_back() const override { return gives_back; }
    void give_back_if_stalled() override {}

    void release_oldest() {
        ring.release(slots.front());
        slots.pop_front();
        ring.serve();
    }

    Ring& ring;
    const bool gives_back;
    std::deque<i64> slots;
};

void a_lone_user_takes_the_whole_ring_and_then_shares_it() {
    Ring ring(kAddress, 16, kChunk);
    GreedyUser first(ring, true);
    require(length(first.slots) == 16, "alone, it has ", first.slots.size(), " slots");
    std::deque<GreedyUser> later;
    for (int n = 0; n < 3; n++) later.emplace_back(ring, true);
    for (int n = 0; n < 20; n++) first.release_oldest();
    for (const GreedyUser& user : later) require(length(user.slots) == 4, "one of four has ", user.slots.size());
}

void peers_that_cannot_be_stopped_hold_up_half_of_a_ring_and_then_a_slot_each() {
    Ring ring(kAddress, 16, kChunk);
    GreedyUser first(ring, false), second(ring, false);
    require(length(first.slots) == 8, "the first has ", first.slots.size(), " slots");
    require(length(second.slots) == 1, "the second has ", second.slots.size(), " slots");
}

void slots_that_have_landed_leave_room_for_more() {
    Ring ring(kAddress, 16, kChunk);
    GreedyUser user(ring, false);
    for (i64 address : user.slots) ring.secure(address);
    ring.serve();
    require(length(user.slots) == 16, "it has ", user.slots.size(), " slots");
}

void slots_are_neighbours_in_whatever_order_they_came_back() {
    Ring ring(kAddress, 4, kChunk);
    GreedyUser user(ring, true);
    for (int n : {2, 0, 3, 1}) ring.release(user.slots[n]);
    const std::deque<i64> before = std::exchange(user.slots, {});
    ring.serve();
    require(user.slots == before, "they came in another order");
}

void only_neighbours_are_joined() {
    const auto plan = std::make_shared<const Plan>(std::vector<Part>{});
    const auto other_plan = std::make_shared<const Plan>(std::vector<Part>{});
    const auto job = [](Copy copy) { return make_job(std::move(copy), {}, nullptr); };
    const JobPtr first = job({plan, 100, 110, 0, 5000});
    JobGroup group(first, first->copy);
    require(!group.join(job({other_plan, 110, 120, 0, 5010})), "it took another plan");
    require(!group.join(job({plan, 120, 130, 0, 5010})), "it left out bytes of the plan");
    require(!group.join(job({plan, 110, 120, 0, 5020})), "it left out a slot");
    require(!group.join(job({plan, 110, 120, 5010, 0})), "it joined unpacking to packing");
    const JobPtr cancelled = job({plan, 110, 120, 0, 5010});
    cancelled->cancelled = true;
    require(!group.join(cancelled), "it took a cancelled job");
    for (i64 at = 110; at < 300; at += 10) group.join(job({plan, at, at + 10, 0, 4900 + at}));
    require(group.end() - group.begin() == JobGroup::kMaxJobs, "it is not just full");
    require(group.copy().nbytes() == 10 * JobGroup::kMaxJobs, "its copy has ", group.copy().nbytes(), " bytes");
}

void reads_are_joined_only_if_both_rings_have_them_side_by_side() {
    const auto read = [](i64 src, i64 dst) { return make_job({nullptr, 0, 10, src, dst}, {}, nullptr); };
    const JobPtr first = read(100, 500);
    JobGroup group(first, first->copy);
    require(!group.join(read(120, 510)), "it left out a slot of the sender");
    require(!group.join(read(110, 520)), "it left out a slot of the receiver");
    require(group.join(read(110, 510)), "it refused a neighbour");
}

}  // namespace

int main() {
    run_test("a window fills a long link", a_window_fills_a_long_link);
    run_test("a window shrinks", a_window_shrinks_when_its_link_slows_down);
    run_test("chunks are packed in bursts", chunks_are_packed_in_bursts_and_the_wire_stays_busy);
    run_test("a lone user takes the whole ring", a_lone_user_takes_the_whole_ring_and_then_shares_it);
    run_test("the reserve", peers_that_cannot_be_stopped_hold_up_half_of_a_ring_and_then_a_slot_each);
    run_test("slots that have landed", slots_that_have_landed_leave_room_for_more);
    run_test("slots are neighbours", slots_are_neighbours_in_whatever_order_they_came_back);
    run_test("only neighbours are joined", only_neighbours_are_joined);
    run_test("reads are joined", reads_are_joined_only_if_both_rings_have_them_side_by_side);
}
