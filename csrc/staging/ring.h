// Shares out the slots of a staging ring, whose memory Python owns. Used under the core's lock.
//
// Peers that stall must not hold up the others. So a user that can give a slot back may take any, but those from the
// reserved half are revocable. A user that cannot gets from the reserve only its first slot.
#pragma once

#include <map>

#include "common.h"

namespace kvferry {

// The chunks of full size that a link has between being packed and being released.
constexpr i64 kWindow = 4;

class RingUser {
public:
    virtual ~RingUser() = default;

    // It is this user's turn to call `acquire`.
    virtual void resume() = 0;

    virtual bool can_give_back() const = 0;

    // Others are waiting: release the slots that a stalled peer keeps.
    virtual void give_back_if_stalled() = 0;
};

struct Slot {
    i64 address = 0;
    bool revocable = false;
};

class Ring {
public:
    Ring(i64 address, i64 num_slots, i64 slot_bytes);

    i64 slot_bytes() const { return slot_bytes_; }
    i64 slots_in_use() const { return length(owners_); }

    // A slot, valid until `release`. If there is none for this user, it waits in line for `resume`.
    std::optional<Slot> acquire(RingUser& user);

    // For a Python backend, which does not wait in line. 0 if there is none.
    i64 try_acquire(bool holds_any);

    void release(i64 address);

    // Takes the user out of the line. It must live until it has released its slots.
    void forget(RingUser& user);

    // For a user that is being destroyed. It has a slot only if memory ran out just after it took one.
    void release_all(RingUser& user);

    // Hands free slots to those in line: first to whoever holds fewest.
    void serve();

    void tick();

private:
    i64 held_by(RingUser* user) const;
    bool has_room(bool holds_any, bool can_give_back) const;
    RingUser* next_in_line() const;
    i64 take(RingUser* user);

    const i64 num_slots_, slot_bytes_;
    Words free_;  // a stack, so that warm slots are used first
    std::map<i64, RingUser*> owners_;
    std::map<RingUser*, i64> num_held_;
    std::vector<RingUser*> line_;
    RingUser* served_ = nullptr;
};

}  // namespace kvferry
