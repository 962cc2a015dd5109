// What every part of the core uses: numbers, faults, and plain structs that list their fields.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

// Lists a struct's fields in order, for the wire codec and for the Python binding.
#define KV_FIELDS(...)                              \
    auto fields() { return std::tie(__VA_ARGS__); } \
    auto fields() const { return std::tie(__VA_ARGS__); }

namespace kvferry {

using i64 = std::int64_t;
using Words = std::vector<i64>;
using ConnectionId = i64;

constexpr i64 KiB = 1 << 10;
constexpr i64 MiB = 1 << 20;

// Bytes that are not text.
struct Blob {
    std::string data;
};

// An error, as a value or as an exception. `kind` names a class of kvferry.errors.
struct Fault {
    std::string kind;
    std::string text;
    KV_FIELDS(kind, text)
};
using MaybeFault = std::optional<Fault>;

inline void append(std::string& out, std::string_view piece) { out += piece; }

template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
void append(std::string& out, Number number) {
    if constexpr (std::is_integral_v<Number>) {
        out += std::to_string(number);
    } else {
        char digits[32];
        std::snprintf(digits, sizeof digits, "%g", number);
        out += digits;
    }
}

template <typename... Pieces>
std::string text(const Pieces&... pieces) {
    std::string out;
    (append(out, pieces), ...);
    return out;
}

// It is kept out of line, so that the paths of a healthy request stay short.
template <typename... Pieces>
[[gnu::cold, gnu::noinline]] Fault fault(const char* kind, const Pieces&... pieces) {
    return {kind, text(pieces...)};
}

inline Fault out_of_memory() { return fault("BusyError", "this rank is out of memory"); }

template <typename Container>
i64 length(const Container& container) {
    return static_cast<i64>(container.size());
}

template <typename Container, typename Value>
bool contains(const Container& container, const Value& value) {
    return std::find(container.begin(), container.end(), value) != container.end();
}

template <typename Container, typename Predicate>
void erase_where(Container& container, Predicate predicate) {
    container.erase(std::remove_if(container.begin(), container.end(), predicate), container.end());
}

// A pointer to the value under `key`, or null.
template <typename Map, typename Key>
auto* lookup(Map& map, const Key& key) {
    auto found = map.find(key);
    return found == map.end() ? nullptr : &found->second;
}

inline i64 ceil_div(i64 dividend, i64 divisor) { return (dividend + divisor - 1) / divisor; }

}  // namespace kvferry
