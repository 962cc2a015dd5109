// A sending rank's caller. Its blocks hold a request's bytes only from when they are ready until the transfer ends, so
// a read at any other time shows in the receiver's blocks.
#pragma once

#include "simulator/rank.h"

namespace kvferry::testing {

inline std::string aux_of(const Request& request, i64 rank) { return text(request.id, " of rank ", rank); }

class SendingRank : public Rank {
public:
    SendingRank(World& in, i64 instance, i64 group, i64 own_rank)
        : Rank(in, text("sender ", instance, ".", group, ".", own_rank), own_rank, 1, in.deployment.send_slots) {}

    // What Python does once a receiver has dialled.
    End& accept(std::shared_ptr<DataPath> path, ReceiverInfo info) {
        const LinkKind& link = world.deployment.link;
        End& end = add_end(std::move(path));
        endpoint_.add_receiver(end.id, std::move(info));
        if (link.inlet == Inlet::kStream) end.mover = std::make_shared<StreamOutlet>(*this, *end.path);
        endpoint_.set_outlet(end.id, chunk_spec(end, link.send_ring));
        return end;
    }

    void drain() {
        draining_ = true;
        endpoint_.drain();
    }

    void start_send(Request& request) {
        if (draining_) return;
        Call& call = begin(request, true);
        const bool streaming = !world.deployment.is_orderly() && world.random.chance(0.3);
        const Terms terms{request.num_tokens, {}, {}, request.tag, request.tracks_group && rank == 0};
        auto readiness = std::make_unique<Readiness>(endpoint_.layout(), terms);
        const i64 num_given = streaming ? world.random.below(kMaxBlocks + 1) : kMaxBlocks;
        Progress progress = readiness->begin({part_of(call, 0, num_given)}, {aux_of(request, rank)}, streaming);
        const FenceId fence = compute(call, kLayers, streaming ? 0 : request.num_tokens);
        endpoint_.sender().post(call.transfer, std::move(readiness), std::move(progress), fence);
        if (streaming) later([this, &call, num_given] { advance(call, 0, num_given); });
    }

    void cancel(Request& request) override {
        const Call* call = lookup(calls, request.id);
        if (!call || call->transfer->ended) return;
        endpoint_.sender().cancel(*call->transfer);
        require(call->transfer->ended, "promise 4: the cancel of ", request.id, " waited for a peer");
    }

    void check_read(i64 address, i64 nbytes) override {
        const bool is_own = lies_in(cache.region(), address, nbytes) || lies_in(ring, address, nbytes);
        require(is_own, "promise 5: ", name, " read outside its pool");
    }

    void check_write(i64 address, i64 nbytes) override {
        require(is_scratch(address, nbytes), "promise 2: ", name, " wrote outside its ring");
    }

private:
    static Words part_of(const Call& call, i64 first, i64 stop) {
        return {call.table.begin() + first, call.table.begin() + stop};
    }

    // More tokens become ready, in the first layer or in both. Their blocks are appended, or else given with all
    // others.
    void advance(Call& call, i64 num_ready, i64 num_given) {
        if (call.transfer->ended) return;
        const Request& request = *call.request;
        const i64 num_tokens = std::min(request.num_tokens, num_ready + 1 + world.random.below(kMaxTokens));
        const i64 num_layers = world.random.chance(0.3) ? 1 : kLayers;
        touch(request.id);
        const FenceId fence = compute(call, num_layers, num_tokens);
        Advance change{true, num_tokens, std::nullopt, num_layers, {}, {}, {aux_of(request, rank)}};
        const i64 num_blocks = std::max(num_given, ceil_div(num_tokens, kRows));
        if (world.random.chance(0.7)) {
            change.appended = {part_of(call, num_given, num_blocks)};
            world.counts["call: append"]++;
        } else {
            change.tables = {part_of(call, 0, num_blocks)};
        }
        endpoint_.sender().advance(*call.transfer, std::move(change), fence);
        if (num_layers == kLayers && num_tokens == request.num_tokens) return;
        later([this, &call, num_tokens, num_blocks] { advance(call, num_tokens, num_blocks); });
    }

    // Fills the blocks now, or else just before the fence that it returns has passed.
    FenceId compute(Call& call, i64 num_layers, i64 num_tokens) {
        if (world.deployment.is_orderly() || world.random.chance(0.8)) {
            fill(call, num_layers, num_tokens);
            return 0;
        }
        later([this, &call, num_layers, num_tokens, fence = next_fence_] {
            if (call.transfer->ended) return;
            fill(call, num_layers, num_tokens);
            touch(call.request->id);
            endpoint_.sender().pass_fence(*call.transfer, fence, {});
        });
        return next_fence_++;
    }

    void fill(const Call& call, i64 num_layers, i64 num_tokens) {
        for (i64 layer = 0; layer < num_layers; layer++) {
            for (i64 token = 0; token < num_tokens; token++) {
                const std::uint32_t content = call.request->content(rank, layer, token);
                std::memcpy(bytes_at(cache.cell(call.table, layer, token)), &content, kCellBytes);
            }
        }
    }

    void note_incoming(const Message& message) override {
        if (const auto* ask = std::get_if<Ask>(&message)) touch(ask->id);
        if (const auto* commit = std::get_if<Commit>(&message)) touch(commit->id);
        if (const auto* renew = std::get_if<Renew>(&message)) {
            for (const std::string& id : renew->ids) touch(id);
        }
    }

    void note_outgoing(const End&, const Message& message) override {
        if (std::holds_alternative<Draining>(message)) world.counts["ask: turned away"]++;
        const auto* confirm = std::get_if<Confirm>(&message);
        if (confirm) world.counts[confirm->intact ? "chunk: confirmed" : "chunk: revoked"]++;
    }

    void check_done(const Call& call) override {
        require(call.request->is_committed_to(*this), "promise 1: the send of ", call.request->id,
                " is DONE before its readers committed");
        Request& request = *call.request;
        request.num_sent++;
        if (!request.tracks_group || rank != 0) return;
        require(request.num_sent == world.deployment.group_size, request.id, " is DONE on the first rank too soon");
        if (world.deployment.group_size > 1) world.counts["outcome: DONE on a whole group"]++;
    }

    FenceId next_fence_ = 1;
    bool draining_ = false;
};

// Ranks by DP group.
using Instance = std::vector<std::vector<SendingRank*>>;

}  // namespace kvferry::testing
