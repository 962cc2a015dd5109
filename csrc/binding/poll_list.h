// The Python Transfers that `poll` has yet to list. The GIL guards it.
//
// It is here and not in Python so that no signal handler can run in the midst of an update. Nor does anything here run
// Python code: references that it lets go are handed to the caller, to be dropped afterwards.
#pragma once

#include <deque>

#include "binding/convert.h"
#include "protocol/transfer.h"

namespace kvferry::binding {

class PollList {
public:
    using Dropped = std::vector<Object>;

    explicit PollList(i64 limit) : limit_(limit) {}

    void add(i64 number, Object transfer) { pending_[number] = std::move(transfer); }

    // Its caller never got it, so it is not listed.
    Object remove(i64 number) {
        auto node = pending_.extract(number);
        return node ? std::move(node.mapped()) : Object();
    }

    // Moves these from pending to ended. Then it keeps within its bounds, for a caller that does not poll.
    Dropped collect(const std::vector<TransferPtr>& transfers) {
        for (const TransferPtr& transfer : transfers) {
            Object object = remove(transfer->number);
            if (!object.get()) continue;
            if (transfer->aux_bytes) with_aux_.push_back(next_place_);
            ended_[next_place_++] = {std::move(object), transfer, transfer->aux_bytes};
            aux_bytes_ += transfer->aux_bytes;
        }
        Dropped dropped;
        while (length(ended_) > limit_) drop(ended_.begin(), dropped);
        while (!with_aux_.empty() && !ended_.count(with_aux_.front())) with_aux_.pop_front();
        for (size_t n = 0; n < 2 * transfers.size() && aux_bytes_ > kFewAuxBytes && !with_aux_.empty(); n++) {
            const auto entry = ended_.find(with_aux_.front());
            with_aux_.pop_front();
            if (entry != ended_.end() && !shed_aux(entry, dropped)) with_aux_.push_back(entry->first);
        }
        return dropped;
    }

    // Appends those that have ended to a Python list. Returns how many were dropped since the last call.
    i64 drain(PyObject* list) {
        polled_ = true;
        for (; !ended_.empty(); ended_.erase(ended_.begin())) {
            check(PyList_Append(list, ended_.begin()->second.transfer.get()));
        }
        with_aux_.clear();
        aux_bytes_ = 0;
        return std::exchange(num_dropped_, 0);
    }

    // Undoes `drain`, for a call that was interrupted.
    void restore(std::vector<Object> transfers) {
        i64 place = (ended_.empty() ? next_place_ : ended_.begin()->first) - length(transfers);
        for (Object& transfer : transfers) ended_[place++] = {std::move(transfer), nullptr, 0};
    }

    int traverse(visitproc visit, void* arg) const {
        for (const auto& [number, transfer] : pending_) Py_VISIT(transfer.get());
        for (const auto& [place, entry] : ended_) Py_VISIT(entry.transfer.get());
        return 0;
    }

private:
    struct Entry {
        Object transfer;
        TransferPtr native;  // null if it was restored
        i64 aux_bytes = 0;
    };

    static constexpr i64 kFewAuxBytes = 8 * MiB;
    static constexpr i64 kMostAuxBytes = 1024 * MiB;

    // One that its caller still holds costs nothing. Until the first `poll`, there may never be one: then a transfer
    // whose end was seen is not listed, and a send loses only its copy of the caller's own aux. False if it stays.
    bool shed_aux(std::map<i64, Entry>::iterator entry, Dropped& dropped) {
        auto& [object, transfer, aux_bytes] = entry->second;
        if (Py_REFCNT(object.get()) > 1) return false;
        if (aux_bytes_ > kMostAuxBytes || (!polled_ && transfer->seen)) {
            drop(entry, dropped);
            return true;
        }
        if (polled_ || !transfer->sending) return false;
        dropped.emplace_back(PyObject_GetAttrString(object.get(), "_merged_aux"));
        if (PyObject_SetAttrString(object.get(), "_merged_aux", nullptr)) PyErr_Clear();
        aux_bytes_ -= std::exchange(aux_bytes, 0);
        return true;
    }

    void drop(std::map<i64, Entry>::iterator entry, Dropped& dropped) {
        dropped.push_back(std::move(entry->second.transfer));
        aux_bytes_ -= entry->second.aux_bytes;
        ended_.erase(entry);
        num_dropped_++;
    }

    const i64 limit_;
    std::map<i64, Object> pending_;  // by number
    std::map<i64, Entry> ended_;     // by place in the order of ending
    std::deque<i64> with_aux_;       // places
    i64 next_place_ = 0;
    i64 aux_bytes_ = 0;
    i64 num_dropped_ = 0;
    bool polled_ = false;
};

}  // namespace kvferry::binding
