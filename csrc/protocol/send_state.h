// The sender's state machine. It does no I/O, and is used under the core's lock.
//
// Its one rule of safety: Held is said only while the transfer is pending, to a rank that has had its last offer.
#pragma once

#include <list>

#include "protocol/readiness.h"
#include "protocol/ttl_map.h"
#include "staging/packer.h"

namespace kvferry {

// A receiving rank, as Python has introduced it.
struct ReceiverInfo {
    std::string name;
    std::string claimant;  // its instance and DP group
    i64 rank = 0;
    i64 group_size = 0;  // the ranks of that group
    MaybeFault refusal;  // the answer to all its requests, if the two sides disagree
    std::string label;   // for logs and metrics
    KV_FIELDS(name, claimant, rank, group_size, refusal, label)
};

// It lives until `SendStateMachine::lose` has returned.
struct ReceiverConnection : ReceiverInfo {
    ConnectionId id = 0;
    std::shared_ptr<Packer> packer;
    i64 num_claims = 0;
    bool announced = false;
};

// The sends that have not ended.
struct Offers {
    i64 num_blocks = 0;
    double oldest_s = 0;
    KV_FIELDS(num_blocks, oldest_s)
};

// Two claimants may reach a DP group's ranks in different orders, so only its first rank, the arbiter, picks one. The
// others offer to both, and learn the winner from the first commit, which needs the arbiter's offer. In an instance's
// sole group, the arbiter knows that the request will be its own, and may pick before `send`.
class SendStateMachine {
public:
    struct Settings {
        i64 rank;
        double timeout_s;
        i64 max_claims;  // of one receiving rank
        bool arbiter;
        bool sole_group;
    };

    SendStateMachine(Environment& environment, Settings settings);

    // From the caller. `post` and `advance` throw Fault for a mistake, and then change nothing.
    void post(const TransferPtr& transfer, std::unique_ptr<Readiness> readiness, Progress progress, FenceId fence);
    void advance(const Transfer& transfer, Advance change, FenceId fence);
    void pass_fence(const Transfer& transfer, FenceId fence, const MaybeFault& failure);
    void cancel(Transfer& transfer);
    void cancel_all();

    // An `advance` leaves its offers to this, so that its caller's thread pays nothing for each receiver.
    void publish_advanced();
    bool has_advanced() const { return !advanced_.empty(); }

    // Fails all sends, present and future.
    void refuse_all(const Fault& why);

    // Refuses new sends, and so tells receivers at once of each request that has not been sent.
    void drain();

    // From a receiver.
    void ask(ReceiverConnection& receiver, const Ask& message);
    void commit(ReceiverConnection& receiver, const Commit& message);
    void abort(ReceiverConnection& receiver, const Abort& message);
    void withdraw(ReceiverConnection& receiver, const std::string& id);
    void renew(ReceiverConnection& receiver, const std::string& id);
    void lose(ReceiverConnection& receiver, const Fault& why, bool idle);

    void tick();

    bool serves(const ReceiverConnection& receiver, const std::string& id);
    bool receivers_waiting(const std::string& id);

    Offers offers() const;

    // Each request, and what it waits for.
    std::vector<std::pair<std::string, std::string>> describe() const;

private:
    // A receiving rank's Ask, until it commits.
    struct Claim {
        ReceiverConnection* receiver;
        Ask ask;
        Words num_sent;  // blocks by group
        double offered_at = 0;
    };

    struct Pending {
        FenceId fence;
        Progress progress;
    };

    struct Request {
        std::string id;
        TransferPtr transfer;  // null until `send`, since receivers may come first
        std::unique_ptr<Readiness> readiness;
        std::list<Pending> pending;  // the first waits for its fence
        std::optional<Progress> offered;
        std::vector<Claim> claims;
        std::map<i64, Report> reports;      // by the rank that has committed
        std::vector<Peer> peers;            // all that have asked for it or given it up
        std::list<double>::iterator began;  // valid if there is a transfer
        std::string winner;
        std::vector<std::pair<std::string, Fault>> quitters;  // claimants that gave up while a rival was in the running

        Claim* claim_of(const ReceiverConnection& receiver);
        bool open_to(const std::string& claimant) const { return winner.empty() || winner == claimant; }
        bool is_asked_elsewhere(const ReceiverConnection& receiver) const;
        bool is_kept(double now) const;
        const Fault* fault_of(const std::string& claimant) const;
    };

    struct Outcome {
        std::shared_ptr<const Fault> fault;
        size_t winner = 0;  // a hash, since there are many of these; 0 for none
        bool posted = false;
        std::shared_ptr<const std::string> peer;  // the label of a receiver that gave up before `send`
        double kept_until = 0;                    // of a send with `keep_s`, whose receiver may come that late
    };

    Request& entry(const std::string& id);
    void turn_away(const ReceiverConnection& receiver, const Ask& ask);
    void publish(Request& request);
    void offer(const Request& request, Claim& claim);
    void explain_wait(Transfer& transfer, double offered_at, const Report& report);
    void arbitrate(Request& request);
    void award(Request& request, const std::string& claimant);
    bool check_tags(Request& request);
    void dismiss(Request& request, const std::string& claimant, const Fault& why);
    void settle(Request& request);
    template <typename Predicate>
    void refuse(Request& request, const Fault& why, Predicate chosen);
    void remove_claim(Request& request, ReceiverConnection& receiver);
    void end(Request& request, MaybeFault failure);
    static std::string waiting_for(const Request& request);

    Environment& environment_;
    const Settings settings_;
    std::map<std::string, Request> live_;
    std::vector<std::string> advanced_;  // ids
    std::list<double> began_;            // of each transfer, oldest first
    i64 num_blocks_ = 0;                 // of all of them
    TtlMap<std::string> leases_;
    TtlMap<std::string, Outcome> outcomes_;
    MaybeFault refusal_;
    bool draining_ = false;
    bool overflowed_ = false;
};

}  // namespace kvferry
