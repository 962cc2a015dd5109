// The order in which copies are served: oldest first, except that small ones may overtake.
#pragma once

#include <deque>

#include "planning/plan.h"

namespace kvferry {

constexpr i64 kSmallBytes = MiB;

inline bool is_small(const Copy& copy) { return (copy.plan ? copy.plan->nbytes : copy.nbytes()) <= kSmallBytes; }

// While both kinds wait, they share the bytes equally, so a stream of small items cannot starve a large one.
template <typename Item>
class WorkQueue {
public:
    bool empty() const { return small_.empty() && large_.empty(); }
    size_t size() const { return small_.size() + large_.size(); }

    void push(Item item, bool small) { (small ? small_ : large_).push_back(std::move(item)); }

    Item& front() { return turn().front(); }

    // Accounts for `nbytes` of the front item, and removes it if that was all of it.
    void served(i64 nbytes, bool finished) {
        std::deque<Item>& queue = turn();
        small_lead_ += &queue == &small_ ? nbytes : -nbytes;
        if (finished) queue.pop_front();
        if (small_.empty() || large_.empty()) small_lead_ = 0;
    }

    template <typename Predicate>
    void remove_where(Predicate predicate) {
        erase_where(small_, predicate);
        erase_where(large_, predicate);
    }

private:
    std::deque<Item>& turn() { return large_.empty() || (!small_.empty() && small_lead_ <= 0) ? small_ : large_; }

    std::deque<Item> small_, large_;
    i64 small_lead_ = 0;
};

}  // namespace kvferry
