// The receiver's state machine. It does no I/O, and is used under the core's lock. recv_routes.cpp finds a request's
// senders, recv_reads.cpp copies their offers, and recv_state.cpp has the rest.
//
// Its one rule of safety: DONE needs Held from each sender that it read, in answer to a commit that followed every
// sender's last offer and the end of its reads from that one.
#pragma once

#include <set>

#include "protocol/ttl_map.h"
#include "protocol/wanted.h"

namespace kvferry {

// A request of one sending instance, and the address of the rank by which the caller named that instance.
struct RequestName {
    std::string id, instance, entry;
    KV_FIELDS(id, instance, entry)
    std::string key() const { return instance + id; }
};

// A Python planner's answer to event::NeedPlan.
struct Planned {
    std::vector<Part> parts;
    std::optional<std::vector<Part>> check_parts;  // at the sender's own addresses, where those differ
    double plan_s = 0;
    MaybeFault fault;
    KV_FIELDS(parts, check_parts, plan_s, fault)
};

class RecvStateMachine {
public:
    struct Settings {
        i64 rank;
        double timeout_s;
        i64 max_holds;
    };

    RecvStateMachine(Environment& environment, Settings settings);

    // From the caller. `hold` and `decline` throw Fault for a mistake, and then change nothing.
    void post(const TransferPtr& transfer, const RequestName& name, Wanted wanted, std::optional<i64> hint,
              FenceId fence);
    void hold(const RequestName& name);
    void decline(const RequestName& name);
    void pass_fence(const Transfer& transfer, const MaybeFault& failure);
    void cancel(Transfer& transfer);
    void cancel_all();

    // From now on `hold` and `post` throw Fault for a request that is not known here.
    void drain() { draining_ = true; }
    bool is_draining() const { return draining_; }
    i64 num_holds() const { return num_holds_; }

    // From Python, which makes routes. One that is not kept serves only the requests that now wait for it.
    void add_route(const std::string& instance, const RoutePtr& route, bool keep);
    void drop_route(const std::string& instance, i64 group);
    void fail_entry(const std::string& instance, const std::string& entry, i64 last_serial, const Fault& why,
                    const Words& reachable);
    void planned(i64 serial, ConnectionId sender, Planned answer);

    // Forgets the instance's routes if no request has used them for `idle_s`. Returns 0, or else the time still to go.
    double retire(const std::string& instance, double idle_s);

    // From a sender.
    void meet(const SenderConnection& sender);
    void blocks(ConnectionId sender, const Blocks& message);
    void offered(ConnectionId sender, Offer& message);
    void held(ConnectionId sender, const Held& message);
    void failed(ConnectionId sender, const Failed& message);
    void turned_away(const SenderConnection& sender, const Draining& message);
    void lose(ConnectionId sender, const Fault& why);

    // `links_moved` is whether `Link::moved` holds for any link.
    void tick(bool links_moved);

    // Each request, and what it waits for.
    std::vector<std::pair<std::string, std::string>> describe() const;

private:
    // The time during which at least one read or check is open.
    struct Busy {
        i64 num_open = 0;
        double since = 0;
        double ended_s = 0;

        void open(double now) { since = num_open++ ? since : now; }
        void close(double now) { ended_s += --num_open ? 0 : now - since; }
        double seconds(double now) const { return ended_s + (num_open ? now - since : 0); }
    };

    // A request's dealings with one sending rank.
    struct Leg {
        RoutePtr route;
        Route::Member* member = nullptr;
        Supply supply;
        Words reads;                  // their numbers on the link
        std::vector<PlanPtr> checks;  // to verify once the reads have ended
        i64 num_running = 0;          // reads, checks, and plans that Python owes
        Busy copying;
        i64 nbytes = 0;
        i64 fragments = 0;
        bool final = false;
        bool committed = false;
        bool unconfirmed = false;  // it has yet to say Held, and must

        bool is_needed() const { return unconfirmed || !committed; }
    };

    struct Request {
        RequestName name;
        i64 serial = 0;
        TransferPtr transfer;  // null while it is a hold
        PoolWritesPtr writes;
        Wanted wanted;
        bool asking = false;  // its blocks may be written
        std::optional<i64> hint;
        bool searches_all = true;  // or only the hinted DP group
        std::set<i64> routed;
        std::map<i64, Fault> broken;
        std::map<ConnectionId, Leg> legs;
        RoutePtr route;                    // of the DP group that holds the request, once that is known
        i64 num_offering = 0;              // legs of that route whose last offer has not come
        i64 num_unsettled = 0;             // and those that are uncommitted or unconfirmed
        std::optional<ConnectionId> last;  // the sender that wants its commit after all others have confirmed
        Busy copying;
        i64 num_plans = 0;     // that Python owes
        bool streams = false;  // an offer has said that more is to come
        bool ended = false;
    };
    using RequestPtr = std::shared_ptr<Request>;

    // A sending instance.
    struct Source {
        i64 num_groups = 0;  // 0 until it is known
        std::map<i64, RoutePtr> routes;
        std::set<i64> searching;  // serials of the requests that lack a route
        i64 num_requests = 0;
        double used_at = 0;
    };

    RequestPtr request_of(i64 serial) const;
    std::vector<RequestPtr> all_requests() const;
    MaybeFault refusal(const RequestName& name) const;
    RequestPtr open(const RequestName& name);
    void ask(const Request& request, ConnectionId sender, const Leg& leg);
    void choose(Request& request, RoutePtr route);
    void commit_if_read(Request& request, ConnectionId sender, Leg& leg);
    void advance(Request& request);
    void note_phase(const Request& request, double now);
    void name_peers(const Request& request, bool failed);
    std::string_view label_of(const RequestName& name) const;
    void progressed(const Request& request);
    void give_up(Request& request, const char* how);
    void fail(Request& request, const Fault& why);
    void end(Request& request, const MaybeFault& failure);
    void renew();
    static std::string waiting_for(const Request& request);

    void search(Request& request);
    void check_hint(Request& request, const Source& source);
    void follow(Request& request, const RoutePtr& route);
    void break_route(Request& request, const Route& route, const Fault& why);
    void abort_elsewhere(const Request& request, const Fault& why);

    void read_offer(Request& request, Leg& leg, Offer& offer);
    void start_reads(Request& request, Leg& leg, Planned plan);
    Done begin_copy(Request& request, Leg& leg, bool is_check = false);
    void step_ended(Request& request, Leg& leg);
    Report report(const Request& request, const Leg& leg) const;

    // Runs `step`. If that throws, only this request fails.
    template <typename Step>
    void attempt(Request& request, Step step) {
        try {
            step();
        } catch (const Fault& why) {
            fail(request, why);
        } catch (const std::bad_alloc&) {
            fail(request, out_of_memory());
        }
    }

    Environment& environment_;
    const Settings settings_;
    double renew_s_;  // it must suit the sender with the shortest timeout
    double renewed_at_ = -1e18;
    i64 next_serial_ = 0;
    i64 num_holds_ = 0;
    std::map<i64, RequestPtr> live_;  // by serial, so oldest first
    std::map<std::string, i64> serials_;
    std::map<std::string, Source> sources_;
    TtlMap<i64> deadlines_, hinted_;
    TtlMap<std::string, std::shared_ptr<const Fault>> outcomes_;  // a fault only for what befell a hold
    std::set<i64> to_renew_;                                      // holds, and transfers that have moved
    bool draining_ = false;
    bool overflowed_ = false;
};

}  // namespace kvferry
