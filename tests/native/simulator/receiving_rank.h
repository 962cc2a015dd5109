// A receiving rank's caller. It knows which cells may be written at each moment, and what DONE must have put in them.
#pragma once

#include "simulator/routing_rank.h"

namespace kvferry::testing {

class ReceivingRank : public RoutingRank {
public:
    using RoutingRank::RoutingRank;

    void hold(Request& request) {
        if (declined_.count(request.id)) return;
        later([this, &request] { start_receive(request); });
        try {
            endpoint_.receiver().hold(name_of(request));
            world.counts["call: hold"]++;
        } catch (const Fault& why) {
            require(why.kind == "BusyError", "hold() raised ", why.kind);
        }
    }

    void start_receive(Request& request) {
        if (declined_.count(request.id)) return;
        Random& random = world.random;
        const bool orderly = world.deployment.is_orderly();
        Call& call = begin(request, false);
        const i64 start = starts_[request.id] = random.chance(0.8) ? 0 : random.below(request.num_tokens);
        Wanted wanted{{start, request.num_tokens, request.num_tokens}, {}, {call.table}, {}, request.tag};
        if (request.mistaken == this) wanted.tag = {"another"};
        wanted.check(endpoint_.layout());
        std::optional<i64> hint;
        if (!orderly && random.chance(0.4)) hint = random.below(world.deployment.num_groups);
        const FenceId fence = !orderly && random.chance(0.2);
        if (fence) {
            later([this, &call] { pass_fence(call); });
        } else {
            set_writable(call, true);
        }
        endpoint_.receiver().post(call.transfer, name_of(request), std::move(wanted), hint, fence);
    }

    void cancel(Request& request) override {
        const Call* call = lookup(calls, request.id);
        if (!call) {
            world.counts["call: decline"]++;
            declined_.insert(request.id);
            return endpoint_.receiver().decline(name_of(request));
        }
        if (call->transfer->ended) return;
        endpoint_.receiver().cancel(*call->transfer);
        const bool letting_go =
            std::any_of(jobs.begin(), jobs.end(), [](auto& job) { return job->cancelled && job->done; });
        require(call->transfer->ended || letting_go, "promise 4: the cancel of ", request.id, " waited for a peer");
    }

    void check_read(i64 address, i64 nbytes) override {
        bool allowed = lies_in(cache.region(), address, nbytes) || lies_in(ring, address, nbytes);
        for (const End& end : ends) {
            const Rank& sender = *end.far->owner;
            allowed |= lies_in(world.deployment.link.staged ? sender.ring : sender.cache.region(), address, nbytes);
        }
        require(allowed, "promise 5: ", name, " read memory that no sender shares");
    }

    void check_write(i64 address, i64 nbytes) override {
        if (is_scratch(address, nbytes)) return;
        require(lies_in(cache.region(), address, nbytes), "promise 2: ", name, " wrote outside its pool");
        for (i64 cell = cell_number(address); cell <= cell_number(address + nbytes - 1); cell++) {
            require(writable_[cell], "promises 2 and 3: ", name, " is written while its blocks are the caller's");
        }
    }

private:
    i64 cell_number(i64 address) const { return (address - cache.address) / kCellBytes; }

    void pass_fence(Call& call) {
        if (call.transfer->ended) return;
        set_writable(call, true);
        endpoint_.receiver().pass_fence(*call.transfer, {});
    }

    template <typename Visit>
    void for_each_wanted(const Call& call, i64 stop, Visit visit) {
        for (i64 column = 0; column < cache.num_columns; column++) {
            for (i64 layer = 0; reads(column) && layer < kLayers; layer++) {
                for (i64 token = starts_.at(call.request->id); token < stop; token++) {
                    visit(cache.cell(call.table, layer, token, column), call.request->content(column, layer, token));
                }
            }
        }
    }

    // The rows of the last block that lie past the prompt are slack.
    void set_writable(const Call& call, bool writable) {
        const i64 stop = ceil_div(call.request->num_tokens, kRows) * kRows;
        if (call.request->mistaken == this) return;
        for_each_wanted(call, stop, [&](i64 address, std::uint32_t) { writable_[cell_number(address)] = writable; });
    }

    void take_back(const Call& call) override {
        set_writable(call, false);
        Rank::take_back(call);
    }

    void note_incoming(const Message& message) override {
        std::optional<i64> serial;
        if (const auto* offer = std::get_if<Offer>(&message)) serial = offer->serial;
        if (const auto* held = std::get_if<Held>(&message)) serial = held->serial;
        for (auto& [id, call] : calls) {
            if (call.transfer->serial == serial) touch(id);
        }
        if (std::holds_alternative<Confirm>(message) || std::holds_alternative<Digest>(message)) touch_receives();
    }

    void note_outgoing(const End& end, const Message& message) override {
        if (const auto* commit = std::get_if<Commit>(&message)) {
            calls.at(commit->id).request->commits.emplace(this, end.far->owner);
        } else if (const auto* release = std::get_if<Release>(&message); release && release->again) {
            world.counts["chunk: asked for again"]++;
        }
    }

    void check_done(const Call& call) override {
        Request& request = *call.request;
        require(request.mistaken != this, request.id, " is DONE with another tag");
        for_each_wanted(call, request.num_tokens, [&](i64 address, std::uint32_t content) {
            const bool same = !std::memcmp(bytes_at(address), &content, kCellBytes);
            require(same, "promise 1: ", request.id, " is DONE with a wrong byte");
        });
        std::set<i64> offering;
        for (const auto& [sender, aux] : call.transfer->aux) {
            if (aux.data == aux_of(request, sender)) offering.insert(sender);
        }
        require(length(offering) == world.deployment.group_size, "promise 1: ", request.id,
                " is DONE without the last offer, and its aux");
        require(request.winner.value_or(claimant) == claimant, request.id, " is DONE for two claimants");
        request.winner = claimant;
    }

    std::vector<bool> writable_ = std::vector<bool>(cache.region().nbytes / kCellBytes);
    std::map<std::string, i64> starts_;  // the first token that each receive wants
    std::set<std::string> declined_;
};

}  // namespace kvferry::testing
