// Shares out the slots of a staging ring, whose memory Python owns. Used under the core's lock.
//
// Peers that stall must not hold up the others. So a user that can give a slot back may take any, but those from the
// reserved half are revocable. A user that cannot has a slot exposed to its peer until `secure`, and only its first
// exposed slot may come from the reserve.
#pragma once

#include <map>

#include "common.h"

namespace kvferry {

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

    // The peer can no longer hold this slot up: only this rank's own work is left.
    void secure(i64 address);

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
    bool has_room(RingUser& user) const;
    bool can_expose(bool is_first) const;
    RingUser* next_in_line() const;
    i64 take(RingUser* user, bool exposed);

    const i64 num_slots_, slot_bytes_;
    Words free_;  // the lowest is last and is used first, so that slots stay warm, and chunks are neighbours
    std::map<i64, RingUser*> owners_;
    std::map<RingUser*, i64> num_held_;
    std::map<i64, RingUser*> exposed_;
    std::vector<RingUser*> line_;
    RingUser* served_ = nullptr;
};

}  // namespace kvferry
