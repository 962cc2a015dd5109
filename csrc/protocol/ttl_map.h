// Entries that lapse a fixed time after they were last renewed.
#pragma once

#include <map>

#include "common.h"

namespace kvferry {

// All entries last equally long and a renewal moves one to the back, so the front is always the next to lapse.
template <typename Key, typename Value = bool>
class TtlMap {
public:
    explicit TtlMap(double lifetime_s) : lifetime_s_(lifetime_s) {}
    TtlMap(const TtlMap&) = delete;

    size_t size() const { return entries_.size(); }

    const Value* find(const Key& key) const {
        const Entry* entry = lookup(entries_, key);
        return entry ? &entry->value : nullptr;
    }

    void put(const Key& key, double now, Value value = {}) {
        auto [found, is_new] = entries_.try_emplace(key);
        Node* node = &*found;
        if (!is_new) unlink(node);
        node->second = {std::move(value), now + lifetime_s_, newest_, nullptr};
        (newest_ ? newest_->second.newer : oldest_) = node;
        newest_ = node;
    }

    void remove(const Key& key) {
        auto found = entries_.find(key);
        if (found == entries_.end()) return;
        unlink(&*found);
        entries_.erase(found);
    }

    // The oldest key, if it has lapsed. It stays until it is removed.
    std::optional<Key> lapsed(double now) const {
        if (oldest_ && oldest_->second.deadline <= now) return oldest_->first;
        return std::nullopt;
    }

    // Removes what has lapsed, and then the oldest of those beyond `limit`. True if there were any beyond it.
    bool expire(double now, size_t limit) {
        while (std::optional<Key> key = lapsed(now)) remove(*key);
        const bool overflowed = size() > limit;
        while (size() > limit) remove(Key(oldest_->first));
        return overflowed;
    }

private:
    struct Entry;
    using Node = std::pair<const Key, Entry>;
    struct Entry {
        Value value;
        double deadline;
        Node* older;
        Node* newer;
    };

    void unlink(Node* node) {
        const Entry& entry = node->second;
        (entry.older ? entry.older->second.newer : oldest_) = entry.newer;
        (entry.newer ? entry.newer->second.older : newest_) = entry.older;
    }

    double lifetime_s_;
    std::map<Key, Entry> entries_;  // a hash table would pause for all of them as it grows
    Node* oldest_ = nullptr;
    Node* newest_ = nullptr;
};

constexpr size_t kMaxOutcomes = 1 << 20;
constexpr char kForgottenEarly[] = " requests in timeout_s: the oldest outcomes are forgotten early";

}  // namespace kvferry
