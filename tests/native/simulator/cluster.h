// The ranks and requests of one deployment, with every first call waiting for its turn.
#pragma once

#include "simulator/receiving_rank.h"

namespace kvferry::testing {

struct Cluster {
    Cluster(Deployment drawn, Random seeded, Counts& counts) : world(std::move(drawn), seeded, counts) {
        add_ranks();
        for (i64 number = 0; number < world.deployment.num_requests; number++) add_request(number);
        for (Request& request : requests) queue_calls(request);
    }

    void pass_time(double seconds) {
        for (const auto& rank : ranks) rank->tick(seconds);
    }

    bool is_waiting() const {
        return std::any_of(ranks.begin(), ranks.end(), [](auto& rank) { return rank->is_waiting(); });
    }

    // Both ends of each connection.
    std::vector<End*> ends() const {
        std::vector<End*> all;
        for (const auto& rank : ranks) {
            for (End& end : rank->ends) all.push_back(&end);
        }
        return all;
    }

    const std::vector<SendingRank*>& holders_of(const Request& request) const {
        return instances[request.instance][request.group];
    }

    // Where peers freeze, each has requests of its own. Elsewhere all claimants are rivals for each.
    bool wants(i64 claimant, const Request& request) const {
        return world.deployment.mood != Mood::kFrozen || request.number % length(claimants) == claimant;
    }

    World world;
    std::deque<Request> requests;
    std::vector<std::unique_ptr<Rank>> ranks;
    std::vector<Instance> instances;
    std::vector<std::vector<ReceivingRank*>> claimants;

private:
    template <typename Kind, typename... Arguments>
    Kind* add_rank(const Arguments&... arguments) {
        return static_cast<Kind*>(ranks.emplace_back(std::make_unique<Kind>(world, arguments...)).get());
    }

    void add_ranks() {
        const Deployment& deployment = world.deployment;
        instances.assign(deployment.num_instances, Instance(deployment.num_groups));
        for (i64 instance = 0; instance < deployment.num_instances; instance++) {
            for (i64 group = 0; group < deployment.num_groups; group++) {
                for (i64 rank = 0; rank < deployment.group_size; rank++) {
                    instances[instance][group].push_back(add_rank<SendingRank>(instance, group, rank));
                }
            }
        }
        claimants.resize(deployment.claimant_sizes.size());
        for (i64 claimant = 0; claimant < length(claimants); claimant++) {
            for (i64 rank = 0; rank < deployment.claimant_sizes[claimant]; rank++) {
                claimants[claimant].push_back(add_rank<ReceivingRank>(instances, claimant, rank));
            }
        }
    }

    void add_request(i64 number) {
        Request& request = requests.emplace_back();
        request.id = std::string(1, static_cast<char>('a' + number));
        request.number = number;
        request.instance = number % length(instances);
        request.group = world.random.below(world.deployment.num_groups);
        request.num_tokens = world.deployment.is_orderly() ? kMaxTokens : 1 + world.random.below(kMaxTokens);
        for (const auto& group : claimants) request.claimants.emplace_back(group.begin(), group.end());
        if (world.random.chance(0.5)) request.tag = {text("tag of ", request.id)};
        request.tracks_group = world.random.chance(0.3);
        const bool may_fail = world.deployment.mood == Mood::kPolite || world.deployment.mood == Mood::kHostile;
        if (may_fail && world.random.chance(0.05)) request.mistaken = world.random.among(world.random.among(claimants));
    }

    void queue_calls(Request& request) {
        if (world.deployment.is_orderly()) {
            instances[0][0][0]->start_send(request);
            claimants[0][0]->start_receive(request);
            return;
        }
        for (SendingRank* rank : holders_of(request)) {
            world.later({rank, [rank, &request] { rank->start_send(request); }});
        }
        for (i64 claimant = 0; claimant < length(claimants); claimant++) {
            if (!wants(claimant, request)) continue;
            for (ReceivingRank* rank : claimants[claimant]) queue_receive(*rank, request);
        }
    }

    void queue_receive(ReceivingRank& rank, Request& request) {
        Step step{&rank, [&rank, &request] { rank.start_receive(request); }};
        if (world.random.chance(0.2)) step.action = [&rank, &request] { rank.hold(request); };
        const bool comes_last = world.deployment.mood == Mood::kFrozen && request.number == 0;
        if (comes_last) return world.slowly(std::move(step));
        world.later(std::move(step));
    }
};

}  // namespace kvferry::testing
