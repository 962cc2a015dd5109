#include "staging/checksums.h"

#include <array>
#include <cstring>

namespace kvferry {
namespace {

// Row k gives what a byte adds to the sum when k more bytes follow it.
constexpr auto kCrcTable = [] {
    std::array<std::array<std::uint32_t, 256>, 8> table{};
    for (std::uint32_t byte = 0; byte < 256; byte++) {
        std::uint32_t crc = byte;
        for (auto& row : table) {
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320 : 0);
            row[byte] = crc;
        }
    }
    return table;
}();

std::uint32_t update_crc(std::uint32_t crc, const unsigned char* data, i64 size) {
    crc = ~crc;
    for (; size >= 8; size -= 8, data += 8) {
        std::uint64_t word;
        std::memcpy(&word, data, sizeof word);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) crc ^= kCrcTable[7 - n][word >> 8 * n & 255];
    }
    for (i64 n = 0; n < size; n++) crc = (crc >> 8) ^ kCrcTable[0][(crc ^ data[n]) & 255];
    return ~crc;
}

}  // namespace

std::shared_ptr<Checksums::Sum> Checksums::start(PlanPtr plan, Summed done) {
    auto sum = std::make_shared<Sum>(Sum{std::move(plan), std::move(done)});
    queue_.push_back(sum);
    pack_next();
    return sum;
}

void Checksums::pack_next() {
    if (packing_) return;
    while (!queue_.empty() && queue_.front().expired()) queue_.pop_front();
    if (queue_.empty()) return;
    const auto sum = queue_.front().lock();
    const i64 nbytes = std::min(buffer_.nbytes, sum->plan->nbytes - sum->at);
    const Copy copy{sum->plan, sum->at, sum->at + nbytes, 0, buffer_.address};
    copier_->start(make_job(copy, {}, [this, nbytes](const MaybeFault& failure) { add_piece(nbytes, failure); }));
    packing_ = true;
}

void Checksums::add_piece(i64 nbytes, const MaybeFault& failure) {
    const auto sum = queue_.front().lock();
    queue_.pop_front();
    packing_ = false;
    activity_++;
    if (sum) {
        sum->crc = update_crc(sum->crc, reinterpret_cast<const unsigned char*>(buffer_.address), nbytes);
        sum->at += nbytes;
        if (failure || sum->at == sum->plan->nbytes) {
            sum->done(sum->crc, failure);
        } else {
            queue_.push_back(sum);
        }
    }
    pack_next();
}

}  // namespace kvferry
