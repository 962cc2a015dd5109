#include "net/connection.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "system.h"

namespace kvferry {
namespace {

constexpr double kLeastHeartbeatS = 0.25;
constexpr size_t kMaxBacklog = 256 * MiB;
constexpr size_t kKeptBufferBytes = MiB;

// Drops the bytes before `used` once they are at least half, so that each byte is moved at most once.
void compact(std::string& buffer, size_t& used) {
    if (used < buffer.size() - used) return;
    buffer.erase(0, used);
    used = 0;
    if (buffer.empty() && buffer.capacity() > kKeptBufferBytes) buffer.shrink_to_fit();
}

}  // namespace

Connection::Connection(int fd, std::string peer, double heartbeat_s, double now)
    : name(std::move(peer)),
      fd_(fd),
      heartbeat_s_(heartbeat_s),
      beat_s_(heartbeat_s / 4),
      heard_at_(now),
      told_at_(now) {}

// No message may follow one that was lost.
void Connection::queue(const Message& message) {
    if (mute_) return;
    const size_t before = outbox_.size();
    try {
        encode(message, outbox_);
    } catch (const std::bad_alloc&) {
        outbox_.resize(before);
        mute_ = true;
        throw;
    }
    num_queued_ += outbox_.size() - before;
}

bool Connection::has_delivered() const {
    int unacknowledged = 0;
    if (mute_ || ioctl(fd_, SIOCOUTQ, &unacknowledged) < 0) return true;
    return num_queued_ - static_cast<i64>(outbox_.size() - written_) - unacknowledged >= owed_;
}

void Connection::flush(double now) {
    if (!has_backlog()) return;
    const ssize_t sent = ::send(fd_, outbox_.data() + written_, outbox_.size() - written_, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) {
        written_ += sent;
        told_at_ = now;
    } else if (errno != EAGAIN && errno != EINTR) {  // reading goes on, and ends with the peer's reason if it gave one
        written_ = outbox_.size();
        mute_ = true;
    }
    compact(outbox_, written_);
}

void Connection::receive(double now) {
    char data[64 * KiB];
    const ssize_t size = ::recv(fd_, data, sizeof data, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (size <= 0) throw fault("PeerLostError", size ? error_text(errno) : "it has exited");
    inbox_.append(data, size);
    heard_at_ = now;
}

std::optional<Message> Connection::next_message() {
    while (true) {
        const std::string_view rest = std::string_view(inbox_).substr(parsed_);
        const i64 size = whole_frame_size(rest);
        if (!size) break;
        parsed_ += size;
        if (std::optional<Message> message = decode(rest.substr(0, size))) return message;
    }
    if (parsed_) compact(inbox_, parsed_);
    return std::nullopt;
}

void Connection::pace(const Beat& beat) {
    if (beat.heartbeat_s >= kLeastHeartbeatS) beat_s_ = std::min(heartbeat_s_, beat.heartbeat_s) / 4;
}

MaybeFault Connection::verdict(double now, double slack_s) const {
    if (now - heard_at_ > heartbeat_s_ - slack_s) {
        return fault("PeerLostError", name, " is frozen or cut off: silent for ", heartbeat_s_, " s");
    }
    if (outbox_.size() - written_ > kMaxBacklog && now - told_at_ > heartbeat_s_) {
        return fault("PeerLostError", name, " does not read its messages");
    }
    return std::nullopt;
}

void Connection::hang_up(const Bye& bye, double now) {
    queue(bye);
    flush(now);
    ::shutdown(fd_, SHUT_WR);
    mute_ = true;
}

}  // namespace kvferry
