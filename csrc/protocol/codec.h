// Messages as frames: a 32-bit length, a byte for the type, then the fields in order, all little-endian.
//
// A number takes 8 bytes and a flag one. A text, a list or a nested struct begins with a 32-bit count: of items for a
// list, else of bytes. A struct may end early, leaving its other fields at their defaults, or have more than are known.
#pragma once

#include "protocol/messages.h"

namespace kvferry {

constexpr i64 kFrameHeadBytes = 4;
constexpr i64 kMaxControlFrame = 64 * MiB;  // a layout and the planners' descriptions
constexpr i64 kMaxFrame = 4 * MiB;          // any other message
constexpr i64 kMaxAuxBytes = MiB;

// Appends a whole frame.
void encode(const Message& message, std::string& out);

// The size of the frame with which `bytes` begin, or 0 if it has not all come. Throws Fault if it is too large.
i64 whole_frame_size(std::string_view bytes);

// Nothing for a message of a later release that may be ignored. Throws Fault if the frame is malformed.
std::optional<Message> decode(std::string_view frame);

}  // namespace kvferry
