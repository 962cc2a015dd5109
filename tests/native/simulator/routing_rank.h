// What Python does for a receiving rank: it dials senders, opens links, and answers the core's events.
#pragma once

#include "simulator/sending_rank.h"

namespace kvferry::testing {

class RoutingRank : public Rank {
public:
    RoutingRank(World& in, const std::vector<Instance>& instances, i64 own_claimant, i64 own_rank)
        : Rank(in, text("receiver ", own_claimant, ".", own_rank), own_rank, in.deployment.group_size,
               in.deployment.receive_slots),
          claimant(own_claimant),
          instances_(instances),
          targets_(1 + in.random.below((1 << in.deployment.group_size) - 1)) {
        copier_->slow = in.deployment.is_orderly() && in.deployment.link.inlet == Inlet::kCopier;
    }

    void emit(Event event) override {
        if (const auto* routes = std::get_if<event::NeedRoutes>(&event)) {
            for (i64 group = 0; group < world.deployment.num_groups; group++) {
                if (!routes->groups.empty() && !contains(routes->groups, group)) continue;
                later([this, instance = std::stoi(routes->instance), group] { route(instance, group); });
            }
        } else if (const auto* aborts = std::get_if<event::NeedAborts>(&event)) {
            for (const auto& group : instances_[std::stoi(aborts->instance)]) {
                for (SendingRank* sender : group) later([this, sender, need = *aborts] { abort(*sender, need); });
            }
        } else if (const auto* need = std::get_if<event::NeedPlan>(&event)) {
            later([this, need = *need] { plan(need); });
        } else {
            Rank::emit(std::move(event));
        }
    }

    End& dial(SendingRank& sender) {
        End*& known = dialled_[&sender];
        if (known && !known->lost) return *known;
        const auto path = std::make_shared<DataPath>();
        path->capacity = world.random.pick({1, 2, 100});
        End& end = add_end(path);
        const i64 group_size = world.deployment.claimant_sizes[claimant];
        end.far = &sender.accept(path, {name, text("claimant ", claimant), rank, group_size, {}, name});
        end.far->far = &end;
        endpoint_.add_sender(end.id, {sender.name, sender.rank, kTimeoutS, sender.name});
        if (reads(sender.rank)) open_link(end, sender);
        known = &end;
        return end;
    }

    const i64 claimant;

protected:
    static RequestName name_of(const Request& request) { return {request.id, text(request.instance), kEntry}; }

    bool reads(i64 sending_rank) const { return targets_ >> sending_rank & 1; }

    const std::vector<Instance>& instances_;

private:
    static constexpr char kEntry[] = "the first rank";

    void open_link(End& end, SendingRank& sender) {
        const LinkKind& link = world.deployment.link;
        std::shared_ptr<FakeMover> inlet;
        if (link.inlet == Inlet::kPuller) inlet = std::make_shared<Copier>(*this, end.path.get(), &sender);
        if (link.inlet == Inlet::kStream) inlet = std::make_shared<StreamInlet>(*this, *end.path);
        if (inlet) inlet->slow = world.deployment.is_orderly();
        end.mover = inlet;
        LinkSpec spec{"simulated", link.name, link.staged, chunk_spec(end, link.receive_ring), std::nullopt};
        if (!inlet) spec.chunks.mover = Endpoint::kCopier;
        if (link.inlet != Inlet::kStream) spec.windows = {{sender.ring, sender.ring.address}};
        endpoint_.open_link(end.id, std::move(spec));
    }

    void route(i64 instance, i64 group) {
        const Deployment& deployment = world.deployment;
        const Fault unreachable = fault("PeerLostError", "a sender cannot be dialled");
        if (instances_[instance][0][0]->dead) {
            return endpoint_.receiver().fail_entry(text(instance), kEntry, INT64_MAX, unreachable, {});
        }
        Words& kept = kept_[{instance, group}];
        if (!kept.empty() && std::none_of(kept.begin(), kept.end(), [&](i64 id) { return ends[id].lost; })) return;
        kept.clear();
        const std::vector<SendingRank*>& senders = instances_[instance][group];
        RouteSpec spec{group, deployment.num_groups, {}, {}, "simulated", deployment.by_layer, {}};
        if (std::any_of(senders.begin(), senders.end(), [](auto* sender) { return sender->dead; })) {
            spec.fault = unreachable;
        }
        for (SendingRank* sender : senders) {
            if (sender->dead) continue;
            auto& [connection, target] = spec.members.emplace_back(dial(*sender).id, std::nullopt);
            if (spec.fault) continue;
            kept.push_back(connection);
            if (reads(sender->rank)) target = target_between(sender->cache, cache, sender->rank, deployment.checksums);
            if (target && deployment.python_plans) target->lanes.reset();
        }
        require(endpoint_.add_route(text(instance), std::move(spec), !kept.empty()), "a whole route was refused");
    }

    void abort(SendingRank& sender, const event::NeedAborts& need) {
        if (sender.dead || contains(need.told, sender.name)) return;
        endpoint_.send_abort(dial(sender).id, {need.id, need.fault});
    }

    void plan(const event::NeedPlan& need) {
        const Rank& sender = *ends[need.connection].far->owner;
        TokenRange range = need.range;
        range.start = std::max(range.start, need.dst_start);
        Planned answer;
        try {
            Lane lane(lane_between(sender.cache, cache, sender.rank));
            if (need.src_tables[0]) {
                lane.plan(*need.src_tables[0], *need.dst_tables[0], range, need.selection, answer.parts);
            }
        } catch (const Fault& why) {
            answer.fault = why;
        }
        touch_receives();
        endpoint_.receiver().planned(need.serial, need.connection, std::move(answer));
    }

    const i64 targets_;  // a bit for each rank of a DP group that it reads
    std::map<const Rank*, End*> dialled_;
    std::map<std::pair<i64, i64>, Words> kept_;  // the connections of each route, by instance and DP group
};

}  // namespace kvferry::testing
