// The native core of one Transceiver: an Endpoint, joined to sockets, movers and a progress thread.
//
// One lock guards it all. The progress thread holds it while it handles what has happened, and a caller for one
// command. Neither waits for a peer, a device or the GIL while it does. Commands throw Fault.
#pragma once

#include "copy/cuda/copier.h"
#include "copy/cuda/fences.h"
#include "copy/plugin_mover.h"
#include "net/connection.h"
#include "net/nixl/reader.h"
#include "net/poller.h"
#include "protocol/endpoint.h"
#include "transfers.h"

namespace kvferry {

struct CoreSettings {
    EndpointSettings endpoint;
    MetricSettings metrics;
    double heartbeat_s = 0;
    double spin_s = 0;
    i64 copy_threads = 0;
    std::optional<cuda::Kernel> kernel;  // for a pool on a GPU
    KV_FIELDS(endpoint, metrics, heartbeat_s, spin_s, copy_threads, kernel)
};

// What a call must follow: the work now on a CUDA stream, or else a caller's own event, which Python watches.
struct After {
    std::optional<cuda::Stream> stream;
    FenceId watched = 0;  // positive; the core's own are negative
    KV_FIELDS(stream, watched)
};

struct Snapshot {
    Metrics sends, receives;
    PeerMetrics::Table peers;
    Offers offers;
    bool draining = false;
    KV_FIELDS(sends, receives, peers, offers, draining)
};

class Core : private Environment {
public:
    explicit Core(CoreSettings settings);
    ~Core() override { stop(); }

    // A forked child has none of the core's threads, and its lock may be taken, so the child must leave it alone.
    bool is_forked() const { return getpid() != pid_; }

    // A `receive` is coming. If the progress thread may spin, it wakes and warms up while the caller makes its checks.
    void expect_receive();

    // core_transfers.cpp: the caller's commands.
    TransferPtr send(std::string id, Terms terms, Tables tables, Blob aux, bool streaming, std::optional<After> after,
                     std::optional<Notes> notes);
    TransferPtr receive(RequestName name, Wanted wanted, std::optional<i64> hint, std::optional<After> after,
                        std::optional<Notes> notes);
    void advance(const TransferPtr& transfer, Advance change, std::optional<After> after);
    void pass_fence(const TransferPtr& transfer, FenceId fence, MaybeFault failure);
    void hold(RequestName name);
    void decline(RequestName name);
    bool receivers_waiting(std::string id);

    // Refuses new requests from now on. True if none is left, and the peers have all that was said of them.
    // Python says with how many NeedAborts it has finished.
    bool drain(i64 num_aborts_sent);

    // The transfer then ends promptly, or else it `lingers`.
    void cancel(const TransferPtr& transfer);

    // Returns once the transfer has ended, after `seconds`, or after a signal. It takes no lock.
    void wait(Transfer& transfer, double seconds, bool may_spin) const;

    // Asks for event::WakeAwaiters. False if the transfer has already ended.
    bool await(const TransferPtr& transfer);

    std::vector<TransferPtr> take_ended() { return transfers_.take_ended(); }
    Snapshot metrics();
    i64 in_flight();

    // core_movers.cpp: these give a mover's number.
    i64 add_stream(bool sending);
    i64 add_plugin(i64 name);
    i64 add_nixl_reader(nixl::AgentSpec agent, nixl::ReaderSpec spec, Words borders);
    i64 add_nixl_mail_inlet(nixl::AgentSpec agent, i64 key, i64 max_bytes);
    i64 add_nixl_mail_outlet(nixl::AgentSpec agent, i64 key, std::string peer);
    void attach_stream(i64 mover, i64 socket);
    void end_plugin_job(i64 job, MaybeFault failure);

    // A copy of Python's own, which ends with event::CopyEnded. `cancel_copy` is true if that now follows promptly.
    i64 start_copy(i64 mover, std::vector<Part> parts, i64 begin, i64 end, i64 src, i64 dst);
    bool cancel_copy(i64 copy);
    bool is_copying(i64 copy);

    // core.cpp: connections and events. A connection's first message out is a Beat.
    ConnectionId adopt(i64 fd, std::string name);
    void tell(ConnectionId connection, Blob body);
    void hang_up(ConnectionId connection, Bye bye);
    void add_receiver(ConnectionId connection, ReceiverInfo info);
    void add_sender(ConnectionId connection, SenderInfo info);
    void rename(ConnectionId connection, std::string name);

    // Readable while there are events. Those that can wait are gathered first, for a tick at most.
    i64 event_fd() { return has_events_.get(); }
    std::vector<Event> take_events();

    // Runs any other command of the Endpoint.
    template <typename Work>
    decltype(auto) with_endpoint(Work work) {
        const Command command(*this);
        return work(endpoint_);
    }

    // Cancels every transfer, hangs up on every peer, and refuses new work. Reads that cannot be stopped go on.
    void close(Fault why);

    // Ends the threads and frees the device. From then on nothing touches any pool or ring.
    void stop();

private:
    // Holds the lock for a caller. A quick command leaves its messages for the progress thread to write.
    class Command {
    public:
        explicit Command(Core& core, bool quick = false);
        ~Command();

    private:
        Core& core_;
        const bool quick_;
    };

    struct Fence;

    double now() const override { return monotonic(); }
    void send(ConnectionId connection, const Message& message) override;
    void disconnect(ConnectionId connection, const Fault& why) override;
    void emit(Event event) override;
    void end(const TransferPtr& transfer) override { transfers_.end(transfer); }

    void run();
    void warm_up();
    void step(const epoll_event* ready, int num_ready);
    void run_completions();
    void read_from(ConnectionId id);
    void handle(ConnectionId id, Connection& connection, Message& message);
    void tick(double time);
    void settle();
    void flush(ConnectionId id);
    void mark_ending(ConnectionId id, Bye bye);
    void finish(ConnectionId id);
    void recover() noexcept;
    void check_open() const;
    void announce_events();
    bool has_requests() { return transfers_.in_flight() || endpoint_.receiver().num_holds(); }

    template <typename Post>
    TransferPtr post(std::string id, bool sending, std::optional<Notes>& notes, i64 num_tokens, double began,
                     Fence& fence, Post work);
    void give_up(Transfer& transfer);
    void watch(const TransferPtr& transfer, Fence& fence);
    void fence_passed(const Transfer& transfer, FenceId fence, const MaybeFault& failure);
    nixl::Agent& nixl_agent(const nixl::AgentSpec& spec);

    const pid_t pid_ = getpid();
    const double heartbeat_s_, spin_s_;
    Poller poller_;
    Descriptor has_events_;
    Completions completions_;
    std::unique_ptr<char[]> host_sum_buffer_;
    MoverPtr copier_;
    Transfers transfers_;
    PluginJobs plugin_jobs_;
    std::map<i64, nixl::Agent> nixl_agents_;  // by handle
    Endpoint endpoint_;

    std::atomic<bool> receive_expected_{false};
    std::mutex mutex_;
    std::atomic<int> num_callers_{0};  // that want the lock, which the progress thread would otherwise keep taking
    std::map<ConnectionId, Connection> connections_;
    ConnectionId next_connection_ = 1;
    Words unflushed_, ending_;  // connections
    cuda::Fences fences_;
    FenceId next_fence_ = -1;
    std::map<i64, std::pair<MoverPtr, JobPtr>> copies_;
    i64 next_copy_ = 0;
    i64 num_aborts_needed_ = 0;
    std::vector<Event> events_;
    bool announced_ = false;     // `has_events_` is readable
    std::vector<char> reserve_;  // freed when memory runs out, so that requests can still be failed
    double ticked_at_;
    bool polling_ = false;             // there is work that has no descriptor
    std::exception_ptr interruption_;  // what cut a step short
    bool closed_ = false;
    bool stopped_ = false;
    std::thread thread_;
};

}  // namespace kvferry
