// One seeded deployment, and one order of everything that can happen in it.
//
// The ranks check the promises that hold at every step. Those that hold at the end are checked here: what each Mood
// names, and that no schedule leaves anything behind.
#pragma once

#include "simulator/cluster.h"

namespace kvferry::testing {

class Schedule : private Cluster {
public:
    Schedule(const Deployment& drawn, Random seeded, Counts& counts)
        : Cluster(drawn, seeded, counts), mood_(drawn.mood), random_(world.random) {
        const i64 num_calls = drawn.num_requests * (length(ranks) - drawn.group_size * (drawn.num_groups - 1));
        fault_rate_ = random_.pick({0.5, 1.0, 2.0}) / (num_calls * drawn.group_size + 4) / (drawn.link.staged ? 5 : 3);
    }

    void run() {
        if (mood_ == Mood::kFrozen) {
            serve_beside_frozen_peers();
        } else if (mood_ == Mood::kBacklog) {
            serve_backlog();
        } else {
            drain();
        }
        fault_rate_ = 0;
        finish();
        if (mood_ == Mood::kCalm) check_one_winner();
        if (world.deployment.noise) {  // a lost Withdraw or Release leaves something for as long as its connection
            for (End* end : ends()) end->owner->sever(*end);
            drain();
        }
        for (const auto& rank : ranks) {
            if (!rank->dead) rank->check_nothing_is_left();
        }
        world.counts[text("mood: ", mood_name())]++;
        world.counts[text("link: ", world.deployment.link.name)]++;
        world.counts["steps"] += world.num_steps;
    }

private:
    static constexpr i64 kMaxSteps = 50'000;
    static constexpr double kHintS = 0.25;
    static constexpr double kTickS = 0.0625;  // all times are exact in binary, on any clock

    const char* mood_name() const { return kMoodNames[static_cast<int>(mood_)]; }

    void step() {
        world.run_one();
        require(world.num_steps < kMaxSteps, "promise 4: the ranks never stop talking");
    }

    void drain() {
        while (!world.is_idle() || world.has_slow_steps() || !stalls_.empty()) {
            if (!world.is_idle()) {
                if (random_.chance(fault_rate_)) cause_fault();
                step();
            } else if (!stalls_.empty()) {
                resume();
            } else {
                world.start_slow_steps();
            }
        }
    }

    void finish() {
        const bool may_time_out = mood_ == Mood::kHostile || mood_ == Mood::kFrozen;
        for (int round = 0; round < (may_time_out ? 8 : 2) && is_waiting(); round++) {
            pass_time(round < 2 ? kHintS : kTimeoutS);
            drain();
        }
        require(!is_waiting(), "promise 4: a transfer of a ", mood_name(), " schedule does not end");
    }

    void cause_fault() {
        const i64 num_kinds = mood_ == Mood::kCalm ? 1 : mood_ == Mood::kPolite ? 3 : 9;
        static constexpr std::pair<const char*, void (Schedule::*)()> kFaults[] = {
            {"stall", &Schedule::stall}, {"cancel", &Schedule::cancel},         {"cancel", &Schedule::cancel},
            {"stall", &Schedule::stall}, {"expiry", &Schedule::expire},         {"cut", &Schedule::cut},
            {"crash", &Schedule::crash}, {"broken data path", &Schedule::shut}, {"drain", &Schedule::drain_sender}};
        const auto& [name, cause] = kFaults[random_.below(num_kinds)];
        world.counts[text("fault: ", name)]++;
        (this->*cause)();
    }

    End* any_end() {
        const std::vector<End*> all = ends();
        return all.empty() ? nullptr : random_.among(all);
    }

    void freeze(Gate& victim) {
        victim.stalled = true;
        stalls_.push_back(&victim);
    }

    // Freezes a rank, one direction of a connection, or a data path, until all else has run.
    void stall() {
        End* end = random_.chance(0.6) ? any_end() : nullptr;
        if (!end) return freeze(*random_.among(ranks));
        if (random_.chance(0.3)) return freeze(*end->path);
        freeze(*end);
    }

    // A pause is long enough for a ring to take its slots back, but all of them together are short of a timeout.
    void resume() {
        if (mood_ == Mood::kHostile && random_.chance(0.3)) {
            world.counts["fault: expiry"]++;
            expire();
        } else if (num_pauses_ < 4 && random_.chance(0.5)) {
            num_pauses_++;
            pass_time(0.5);
        } else {
            std::swap(random_.among(stalls_), stalls_.back());
            stalls_.back()->stalled = false;
            stalls_.pop_back();
            world.unpark();
        }
    }

    void cancel() {
        Rank& rank = *random_.among(ranks);
        if (rank.dead || rank.stalled) return;
        rank.cancel(random_.among(requests));
        rank.settle();
    }

    void drain_sender() {
        SendingRank& rank = *random_.among(random_.among(random_.among(instances)));
        if (rank.dead || rank.stalled) return;
        rank.drain();
        rank.settle();
    }

    void expire() { pass_time(random_.pick({kHintS, 1.0, kTimeoutS - 1, kTimeoutS})); }

    void cut() {
        if (End* end = any_end()) end->owner->sever(*end);
    }

    void shut() {
        if (End* end = any_end()) end->path->shut();
    }

    void crash() {
        Rank& rank = *random_.among(ranks);
        rank.dead = true;
        for (End& end : rank.ends) rank.sever(end);
    }

    // The first peer never freezes, and its first request comes once the others have got as far as they can.
    void serve_beside_frozen_peers() {
        const i64 num_peers = std::max(length(instances), length(claimants));
        const auto peer = [&](i64 n) -> Rank& {
            if (length(instances) > 1) return *instances[n][0][0];
            return *claimants[n][0];
        };
        while (world.has_slow_steps() || peer(0).is_waiting() || !world.is_idle()) {
            if (world.is_idle()) {
                pass_time(kTickS);
                world.start_slow_steps();
                continue;
            }
            Rank& victim = peer(1 + random_.below(num_peers - 1));
            if (!victim.stalled && random_.chance(0.04)) {
                world.counts["fault: freeze"]++;
                freeze(victim);
            }
            step();
        }
        for (const auto& [id, call] : peer(0).calls) {
            const MaybeFault& failure = call.transfer->fault;
            require(!failure, "promise 5: frozen peers held up a healthy one: ", failure ? failure->text : "");
        }
        fault_rate_ = 0;
        drain();
    }

    void serve_backlog() {
        double elapsed_s = 0;
        for (; !world.is_idle() || world.has_slow_steps(); world.start_slow_steps()) {
            while (!world.is_idle()) step();
            pass_time(2 * kTickS);
            elapsed_s += 2 * kTickS;
        }
        for (const auto& rank : ranks) {
            for (const auto& [id, call] : rank->calls) {
                const MaybeFault& failure = call.transfer->fault;
                require(!failure, "a backlog on a link that moves failed: ", failure ? failure->text : "");
            }
            require(std::is_sorted(rank->ended.begin(), rank->ended.end()), "a backlog was served out of order");
        }
        if (elapsed_s > kTimeoutS) world.counts["backlog: longer than a timeout"]++;
    }

    void check_one_winner() {
        for (const Request& request : requests) {
            const auto check = [&](const Rank& rank, const std::string& expected) {
                const MaybeFault& failure = rank.calls.at(request.id).transfer->fault;
                const std::string outcome = failure ? failure->kind : "DONE";
                require(outcome == expected, "with no fault, ", request.id, " ended on ", rank.name, " with ", outcome,
                        " and not ", expected);
            };
            for (const Rank* rank : holders_of(request)) check(*rank, "DONE");
            for (i64 claimant = 0; claimant < length(claimants); claimant++) {
                const bool won = claimant == request.winner.value_or(0);
                for (const Rank* rank : claimants[claimant]) check(*rank, won ? "DONE" : "OfferTakenError");
            }
        }
    }

    const Mood mood_;
    Random& random_;
    double fault_rate_;
    std::vector<Gate*> stalls_;
    int num_pauses_ = 0;
};

}  // namespace kvferry::testing
