// One request between two nodes, from its calls to the check of its bytes.
//
// The first kMaxBlocks slots of a pool are sent from, and never written: a reader may go on after the sender has let
// go, which ThreadSanitizer could not tell from a fault. A receiver's blocks are overwritten as soon as they are free.
#pragma once

#include "threads/node.h"

namespace kvferry::testing {

constexpr i64 kMaxBlocks = 16;

class Exchange {
public:
    // Each caller has its own receiving slots.
    Exchange(Node& sender, Node& receiver, std::string id, i64 caller, i64 tokens, Random& random)
        : num_tokens(tokens),
          sender_(sender),
          receiver_(receiver),
          id_(std::move(id)),
          src_(random.shuffled(kMaxBlocks)),
          dst_(random.shuffled(kMaxBlocks)) {
        for (i64& slot : dst_) slot += (1 + caller) * kMaxBlocks;
    }

    void send(bool streaming) { out = sender_.core().send(id_, {num_tokens}, {src_}, {}, streaming, {}, {}); }

    void advance(i64 ready) { sender_.core().advance(out, {true, ready, {}, {}, {src_}, {}, {}}, {}); }

    void receive() {
        const Wanted wanted{{0, num_tokens, num_tokens}, {}, {dst_}, {}, {}};
        in = receiver_.core().receive(sender_.name_of(id_), wanted, {}, {}, {});
    }

    void wait_for_receive() { wait(receiver_, *in); }

    // Waits for the transfers that were begun. True if both are DONE.
    bool finish() {
        if (in) {
            wait_for_receive();
            take_back_blocks();
        }
        if (out) wait(sender_, *out);
        return in && out && in->status == kDone && out->status == kDone;
    }

    void must_be_done() {
        if (finish()) return;
        const MaybeFault& why = in->fault ? in->fault : out->fault;
        throw BrokenPromise(text(id_, " failed with no fault: ", why->kind, ": ", why->text));
    }

    const i64 num_tokens;
    TransferPtr out, in;

private:
    static constexpr double kPatienceS = 30;

    void wait(Node& node, Transfer& transfer) {
        for (const double began = monotonic(); transfer.status == kPending;) {
            require(monotonic() - began < kPatienceS, "promise 4: the ", transfer.sending ? "send" : "receive", " of ",
                    id_, " does not end");
            node.core().wait(transfer, 1, true);
        }
        node.core().take_ended();
    }

    void take_back_blocks() {
        const i64 cell_bytes = receiver_.cache().cell_bytes;
        for (i64 layer = 0; layer < kLayers; layer++) {
            for (i64 token = 0; token < num_tokens; token++) {
                char* ours = bytes_at(receiver_.cache().cell(dst_, layer, token));
                const char* theirs = bytes_at(sender_.cache().cell(src_, layer, token));
                const bool is_wrong = in->status == kDone && std::memcmp(ours, theirs, cell_bytes);
                require(!is_wrong, "promise 1: ", id_, " is DONE with a wrong byte");
                std::memset(ours, 0xEE, cell_bytes);
            }
        }
    }

    Node& sender_;
    Node& receiver_;
    const std::string id_;
    Words src_, dst_;
};

}  // namespace kvferry::testing
