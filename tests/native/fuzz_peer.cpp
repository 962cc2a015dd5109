// A libFuzzer target: any bytes from a peer, to a simulated rank that has requests in flight.
//
// An input is three bytes that choose the victim, its link and its luck, and then the peer's side of their connection.
// A real peer still runs the data path. The victim checks each address that it reads or writes, and in the end must
// have ended every transfer and hold nothing. With --write-seeds=FOLDER, it records what honest peers say instead.
#include <fstream>

#include "simulator/cluster.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

constexpr size_t kHeadBytes = 3;
constexpr int kMaxStepsPerFrame = 64;  // a peer may ask for more than anyone would wait for

Deployment deployment_of(unsigned char choices, Random random) {
    Deployment deployment;
    draw_link(deployment, random);
    deployment.link = kLinkKinds[choices % std::size(kLinkKinds)];
    deployment.checksums = choices & 8;
    deployment.python_plans = choices & 16;
    deployment.num_requests = 2;
    deployment.peers_lie = true;
    return deployment;
}

class Session {
public:
    explicit Session(std::string_view head)
        : cluster_(deployment_of(head[1], Random(head[2])), Random(head[2]), counts_) {
        SendingRank& sender = *cluster_.instances[0][0][0];
        End& dialled = cluster_.claimants[0][0]->dial(sender);
        end_ = head[0] & 1 ? &dialled : dialled.far;
        end_->far->owner->tape = &honest_bytes;
        run();
    }

    // A Beat stands for the passing of time.
    void feed(std::string_view bytes) {
        inbox_ += bytes;
        while (!end_->ending) {
            const i64 size = next_frame_size();
            if (!size) return;
            const std::vector<char> frame(inbox_.begin(), inbox_.begin() + size);  // so that ASan sees where it ends
            inbox_.erase(0, size);
            end_->owner->handle(*end_, {frame.data(), frame.size()});
            end_->owner->settle();
            if (size > kFrameHeadBytes && frame[kFrameHeadBytes] == 0) cluster_.pass_time(1);
            run();
        }
    }

    void finish() {
        for (int round = 0; round < 2 || !cluster_.world.is_idle() || cluster_.is_waiting(); round++) {
            require(round < 100, "promise 4: a transfer does not end");
            for (End* end : cluster_.ends()) end->owner->sever(*end);
            run();
            cluster_.pass_time(kTimeoutS);
        }
        end_->owner->check_nothing_is_left();
    }

    std::string honest_bytes;

private:
    i64 next_frame_size() {
        try {
            return whole_frame_size(inbox_);
        } catch (const Fault& why) {
            end_->owner->disconnect(end_->id, why);
            end_->owner->settle();
            return 0;
        }
    }

    void run() {
        for (int n = 0; n < kMaxStepsPerFrame && !cluster_.world.is_idle(); n++) cluster_.world.run_one();
    }

    Counts counts_;
    Cluster cluster_;
    End* end_;  // the victim's
    std::string inbox_;
};

// Every kind of message, so that the fuzzer need not guess those that an honest run lacks.
std::string rare_frames() {
    const Fault why{"PeerCancelledError", "cancelled"};
    const Message messages[] = {Beat{1},         Renew{{"a", "b"}}, Release{0, true},  Confirm{0, false}, Withdraw{"a"},
                                Abort{"b", why}, Failed{0, why},    Control{{"body"}}, Bye{why, true}};
    std::string bytes;
    for (const Message& message : messages) encode(message, bytes);
    return bytes;
}

void write_seeds(const std::string& folder) {
    for (char victim = 0; victim < 2; victim++) {
        for (char choices = 0; choices < 32; choices++) {
            const std::string head{victim, choices, static_cast<char>(choices + 32 * victim)};
            Session session(head);
            const std::string& said = session.honest_bytes;
            for (size_t at = 0; at < said.size(); at++) session.feed(std::string(1, said[at]));
            std::ofstream(text(folder, "/honest-", +victim, "-", +choices)) << head << said << rare_frames();
        }
    }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
    const std::string option = "--write-seeds=";
    const std::string last = (*argv)[*argc - 1];
    if (last.rfind(option, 0) != 0) return 0;
    write_seeds(last.substr(option.size()));
    std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
    if (size < kHeadBytes) return 0;
    const std::string_view input(data, size);
    Session session(input.substr(0, kHeadBytes));
    Random splits(input[0]);
    for (size_t at = kHeadBytes; at < size;) {
        const size_t piece = 1 + splits.below(splits.pick({4, 64, 4096}));
        session.feed(input.substr(at, piece));
        at += piece;
    }
    session.finish();
    return 0;
}
