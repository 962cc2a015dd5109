// All that the protocol and staging need from outside, besides movers. They do no I/O, so a simulator can stand in.
#pragma once

#include "protocol/events.h"
#include "protocol/messages.h"

namespace kvferry {

// No method calls back into its caller.
class Environment {
public:
    virtual ~Environment() = default;

    virtual double now() const = 0;

    // Does nothing if the connection is lost.
    virtual void send(ConnectionId connection, const Message& message) = 0;

    // No further message of the connection is handled, and `Endpoint::lose` follows.
    virtual void disconnect(ConnectionId connection, const Fault& fault) = 0;

    virtual void emit(Event event) = 0;

    // The transfer's blocks are its caller's again.
    virtual void end(const TransferPtr& transfer) = 0;
};

inline Fault refused_by_drain() { return fault("BusyError", "this rank is draining, and takes no new requests"); }

}  // namespace kvferry
