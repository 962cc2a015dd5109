// The CRC-32 of bytes that lie in this rank's own blocks. Used under the core's lock.
#pragma once

#include <deque>

#include "copy/mover.h"

namespace kvferry {

// Sums take turns at one buffer, which the copier fills a piece at a time.
class Checksums {
public:
    using Summed = std::function<void(i64 crc, const MaybeFault&)>;

    struct Sum {
        PlanPtr plan;
        Summed done;
        i64 at = 0;
        std::uint32_t crc = 0;
    };

    Checksums(MoverPtr copier, Region buffer) : copier_(std::move(copier)), buffer_(buffer) {}

    // Sums the plan's source side. The sum is abandoned, and `done` is not called, if the result is dropped.
    [[nodiscard]] std::shared_ptr<Sum> start(PlanPtr plan, Summed done);

    // Grows with each piece.
    i64 activity() const { return activity_; }

private:
    void pack_next();
    void add_piece(i64 nbytes, const MaybeFault& failure);

    MoverPtr copier_;
    Region buffer_;
    std::deque<std::weak_ptr<Sum>> queue_;
    bool packing_ = false;
    i64 activity_ = 0;
};

}  // namespace kvferry
