#include "staging/ring.h"

#include "staging/send_window.h"

namespace kvferry {

Ring::Ring(i64 address, i64 num_slots, i64 slot_bytes) : num_slots_(num_slots), slot_bytes_(slot_bytes) {
    for (i64 n = num_slots - 1; n >= 0; n--) free_.push_back(address + n * slot_bytes);
}

std::optional<Slot> Ring::acquire(RingUser& user) {
    const bool its_turn = served_ == &user || !next_in_line();
    if (!its_turn || !has_room(user)) {
        if (!contains(line_, &user)) line_.push_back(&user);
        return std::nullopt;
    }
    served_ = nullptr;
    const bool revocable = length(free_) <= ceil_div(num_slots_, 2);
    return Slot{take(&user, !user.can_give_back()), revocable};
}

i64 Ring::try_acquire(bool holds_any) { return can_expose(!holds_any) ? take(nullptr, true) : 0; }

void Ring::secure(i64 address) { exposed_.erase(address); }

void Ring::release(i64 address) {
    auto owner = owners_.find(address);
    if (owner == owners_.end()) return;
    if (--num_held_[owner->second] == 0) num_held_.erase(owner->second);
    owners_.erase(owner);
    exposed_.erase(address);
    free_.insert(std::lower_bound(free_.begin(), free_.end(), address, std::greater()), address);
}

void Ring::forget(RingUser& user) {
    erase_where(line_, [&](RingUser* waiting) { return waiting == &user; });
}

void Ring::release_all(RingUser& user) {
    forget(user);
    for (auto next = owners_.begin(); next != owners_.end();) {
        const auto [address, owner] = *next++;
        if (owner == &user) release(address);
    }
}

void Ring::serve() {
    while (RingUser* user = next_in_line()) {
        forget(*user);
        served_ = user;
        user->resume();
    }
    served_ = nullptr;
}

void Ring::tick() {
    if (line_.empty()) return;
    std::vector<RingUser*> holders;
    for (const auto& [address, user] : owners_) {
        const bool others_wait = length(line_) > 1 || line_[0] != user;
        if (user && others_wait && !contains(holders, user)) holders.push_back(user);
    }
    for (RingUser* holder : holders) holder->give_back_if_stalled();
}

i64 Ring::held_by(RingUser* user) const {
    const i64* count = lookup(num_held_, user);
    return count ? *count : 0;
}

bool Ring::has_room(RingUser& user) const {
    if (user.can_give_back()) return !free_.empty();
    const auto is_its_own = [&](const auto& slot) { return slot.second == &user; };
    return can_expose(std::none_of(exposed_.begin(), exposed_.end(), is_its_own));
}

// The reserve never keeps a lone link from its smallest window.
bool Ring::can_expose(bool is_first) const {
    const i64 reserve = std::clamp<i64>(num_slots_ - kMinWindowChunks, 0, num_slots_ / 2);
    return !free_.empty() && (is_first || length(exposed_) < num_slots_ - reserve);
}

RingUser* Ring::next_in_line() const {
    RingUser* next = nullptr;
    if (free_.empty()) return next;
    for (RingUser* user : line_) {
        if (has_room(*user) && (!next || held_by(user) < held_by(next))) next = user;
    }
    return next;
}

i64 Ring::take(RingUser* user, bool exposed) {
    const i64 address = free_.back();
    owners_[address] = user;
    num_held_[user]++;
    if (exposed) exposed_[address] = user;
    free_.pop_back();
    return address;
}

}  // namespace kvferry
