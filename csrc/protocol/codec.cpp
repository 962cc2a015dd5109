#include "protocol/codec.h"

#include <cstring>

namespace kvferry {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

using Count = std::uint32_t;

constexpr size_t kMaxTextBytes = 8 * KiB;
constexpr size_t kMaxItems = 64 * KiB;  // of a list of anything but numbers, whose items grow when decoded
constexpr size_t kControlType = 2;
constexpr size_t kFirstOptionalType = 128;
static_assert(std::is_same_v<std::variant_alternative_t<kControlType, Message>, Control>);

Fault malformed(const char* why) { return fault("ProtocolError", "malformed message: ", why); }

class Encoder {
public:
    explicit Encoder(std::string& out) : out_(out) {}

    void put(bool flag) { out_ += static_cast<char>(flag); }
    void put(i64 number) { raw(&number, sizeof number); }
    void put(double number) { raw(&number, sizeof number); }
    void put(const std::string& words) { counted(words.data(), std::min(words.size(), kMaxTextBytes), 1); }
    void put(const Blob& blob) { counted(blob.data.data(), blob.data.size(), 1); }
    void put(const Words& words) { counted(words.data(), words.size(), sizeof(i64)); }

    template <typename Item>
    void put(const std::vector<Item>& items) {
        counted(nullptr, items.size(), 0);
        for (const Item& item : items) put(item);
    }

    template <typename Struct>
    void put(const Struct& value, std::optional<size_t> type = {}) {
        const size_t start = out_.size();
        counted(nullptr, 0, 0);
        if (type) out_ += static_cast<char>(*type);
        std::apply([&](const auto&... field) { (put(field), ...); }, value.fields());
        const auto size = static_cast<Count>(out_.size() - start - sizeof(Count));
        std::memcpy(&out_[start], &size, sizeof size);
    }

private:
    void raw(const void* data, size_t size) { out_.append(static_cast<const char*>(data), size); }

    void counted(const void* data, size_t count, size_t item_size) {
        const auto head = static_cast<Count>(count);
        raw(&head, sizeof head);
        if (count && item_size) raw(data, count * item_size);
    }

    std::string& out_;
};

class Decoder {
public:
    explicit Decoder(std::string_view bytes) : rest_(bytes) {}

    template <typename Struct>
    void get_fields(Struct& value) {
        std::apply([&](auto&... field) { ((rest_.empty() ? void() : get(field)), ...); }, value.fields());
    }

private:
    void get(bool& flag) { flag = take(1)[0] != 0; }
    void get(i64& number) { number = plain<i64>(); }
    void get(double& number) { number = plain<double>(); }
    void get(Blob& blob) { blob.data = take(plain<Count>()); }

    void get(std::string& words) {
        const size_t size = plain<Count>();
        if (size > kMaxTextBytes) throw malformed("a text is too long");
        words = take(size);
    }

    void get(Words& words) {
        const std::string_view bytes = take(plain<Count>() * sizeof(i64));
        words.resize(bytes.size() / sizeof(i64));
        if (!bytes.empty()) std::memcpy(words.data(), bytes.data(), bytes.size());
    }

    template <typename Item>
    void get(std::vector<Item>& items) {
        const size_t count = plain<Count>();
        if (count > kMaxItems || count > rest_.size() / sizeof(Count)) throw malformed("a list is too long");
        items.resize(count);
        for (Item& item : items) get(item);
    }

    template <typename Struct>
    void get(Struct& value) {
        Decoder(take(plain<Count>())).get_fields(value);
    }

    template <typename Number>
    Number plain() {
        Number number;
        std::memcpy(&number, take(sizeof number).data(), sizeof number);
        return number;
    }

    std::string_view take(size_t size) {
        if (size > rest_.size()) throw malformed("it is cut short");
        const std::string_view taken = rest_.substr(0, size);
        rest_.remove_prefix(size);
        return taken;
    }

    std::string_view rest_;
};

template <size_t kPlace = 0>
std::optional<Message> decode_as(size_t place, std::string_view body) {
    if constexpr (kPlace == std::variant_size_v<Message>) {
        return std::nullopt;
    } else {
        if (place != kPlace) return decode_as<kPlace + 1>(place, body);
        std::variant_alternative_t<kPlace, Message> message;
        Decoder(body).get_fields(message);
        return message;
    }
}

}  // namespace

void encode(const Message& message, std::string& out) {
    const size_t place = message.index();
    const size_t type = place < kNumRequired ? place : place - kNumRequired + kFirstOptionalType;
    std::visit([&](const auto& body) { Encoder(out).put(body, type); }, message);
}

i64 whole_frame_size(std::string_view bytes) {
    if (length(bytes) < kFrameHeadBytes) return 0;
    Count size;
    std::memcpy(&size, bytes.data(), sizeof size);
    const bool may_be_control = length(bytes) == kFrameHeadBytes || bytes[kFrameHeadBytes] == kControlType;
    const i64 limit = may_be_control ? kMaxControlFrame : kMaxFrame;
    if (size > limit) throw fault("ProtocolError", "a message of ", size, " bytes is over the limit of ", limit);
    return length(bytes) < kFrameHeadBytes + size ? 0 : kFrameHeadBytes + size;
}

std::optional<Message> decode(std::string_view frame) {
    if (length(frame) <= kFrameHeadBytes) throw malformed("it is empty");
    const size_t type = static_cast<unsigned char>(frame[kFrameHeadBytes]);
    if (kNumRequired <= type && type < kFirstOptionalType) throw malformed("its type is unknown");
    return decode_as(type < kNumRequired ? type : type - kFirstOptionalType + kNumRequired,
                     frame.substr(kFrameHeadBytes + 1));
}

}  // namespace kvferry
