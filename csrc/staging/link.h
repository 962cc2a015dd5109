// A receiver's open link to one sending rank: runs plans, whatever the backend. Used under the core's lock.
#pragma once

#include "staging/unpacker.h"

namespace kvferry {

class Link {
public:
    struct Settings {
        std::string backend, transport;
        bool staged;
        Unpacker::Settings chunks;  // only its inlet counts if the link is not staged
    };

    Link(Resources& resources, ConnectionId connection, Settings settings);
    Link(const Link&) = delete;

    const std::string& backend() const { return backend_; }
    const std::string& transport() const { return transport_; }

    // These two return a number for `forget`. `done` is called later, unless the read is forgotten first.
    i64 read(const std::string& request, const PlanPtr& plan, const PoolWritesPtr& writes, Done done);

    // Compares what a plan wrote with what its sources hold. This plan has the sender's own addresses.
    i64 verify(const std::string& request, const PlanPtr& plan, Done done);

    void forget(i64 number);

    // These throw Fault if the sender breaks the protocol.
    void packed(const Packed& message);
    void confirm(const Confirm& message);
    void digest(const Digest& message);

    // Breaks the connection if the data path has died alone, so that later requests get a new link.
    void tick(double elapsed_s);

    // Whether bytes moved between the last two ticks.
    bool moved() const { return moved_; }

    // The result expires once no job reads the sender's memory any more.
    std::weak_ptr<void> close();

private:
    struct Check {
        i64 nbytes;
        Done done;
        std::shared_ptr<Checksums::Sum> sum;
        std::optional<i64> ours, theirs;
    };

    void compare(i64 number, const MaybeFault& failure);

    Resources& resources_;
    const ConnectionId connection_;
    const std::string backend_, transport_;
    const bool staged_;
    const MoverPtr inlet_;
    const std::shared_ptr<Unpacker> unpacker_;  // every job of the link holds it, staged or not
    std::map<i64, Check> checks_;
    i64 next_number_ = 0;
    i64 inlet_activity_ = 0, num_unpacked_ = 0, sum_activity_ = 0;
    bool moved_ = false;
    double starved_s_ = 0;  // spent waiting for a chunk, since bytes last arrived
};

}  // namespace kvferry
