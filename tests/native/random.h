// Random choices that a seed repeats with any compiler and library.
#pragma once

#include "common.h"

namespace kvferry::testing {

// SplitMix64.
class Random {
public:
    explicit Random(std::uint64_t seed) : state_(seed) {}

    std::uint64_t next() {
        std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    i64 below(i64 stop) { return static_cast<i64>(next() % stop); }
    bool chance(double probability) { return below(1 << 30) < probability * (1 << 30); }

    template <typename Item>
    Item pick(std::initializer_list<Item> items) {
        return items.begin()[below(length(items))];
    }

    template <typename Items>
    auto& among(Items& items) {
        return items[below(length(items))];
    }

    // The numbers below `stop`, in any order.
    Words shuffled(i64 stop) {
        Words numbers(stop);
        for (i64 n = 0; n < stop; n++) {
            numbers[n] = n;
            std::swap(numbers[n], numbers[below(n + 1)]);
        }
        return numbers;
    }

private:
    std::uint64_t state_;
};

}  // namespace kvferry::testing
