"""Faults to plant in a copy of one file of the core, and what the simulator must then say."""

from typing import NamedTuple


class Planted(NamedTuple):
    file: str
    old: str
    new: str
    symptom: str

    def mutate(self, root):
        source = (root / "csrc" / self.file).read_text()
        assert source.count(self.old) == 1, f"csrc/{self.file} must have this text exactly once: {self.old}"
        return source.replace(self.old, self.new)


RECEIVER, SENDER = "protocol/recv_state.cpp", "protocol/send_state.cpp"
PACKER, UNPACKER = "staging/packer.cpp", "staging/unpacker.cpp"

FAULTS = {
    "skips the commit": Planted(
        RECEIVER, "leg.committed = true;", "leg.committed = true; leg.unconfirmed &= !!request.last;", "wrong byte"
    ),
    "commits before its reads end": Planted(
        RECEIVER,
        "if (request.num_offering || leg.num_running)",
        "if (request.num_offering || leg.committed)",
        "wrong byte",
    ),
    "commits to the first rank at once": Planted(
        RECEIVER, "request.num_unsettled > 1) return;", "leg.committed) return;", "on the first rank too soon"
    ),
    "waits only for the ranks that it read": Planted(
        RECEIVER,
        "if (request.last) leg.unconfirmed = true;",
        "",
        "on the first rank too soon|does not end",
    ),
    "asks before its stream has passed": Planted(
        RECEIVER, "if (!fence) pass_fence(", "pass_fence(", "while its blocks are the caller's"
    ),
    "fails in silence": Planted(
        RECEIVER,
        "const bool lost_the_claim =",
        "return end(request, why); const bool lost_the_claim =",
        "does not end|still holds",
    ),
    "tells only the hinted group": Planted(
        RECEIVER,
        "!request.route) abort_elsewhere(",
        "!request.route && !request.hint) abort_elsewhere(",
        "polite schedule does not end",
    ),
    "confirms after it has let go": Planted(
        SENDER,
        "if (!claim || claim->ask.serial",
        "if (!request) environment_.send(receiver.id, Held{message.serial}); if (!claim || claim->ask.serial",
        "wrong byte",
    ),
    "has no arbiter": Planted(
        SENDER, "if (!request.winner.empty()) return;", "return;", "two claimants|before its readers committed"
    ),
    "ignores the tag of an early receiver": Planted(
        SENDER, "if (check_tags(request)) publish(", "publish(", "another tag|while its blocks are the caller's"
    ),
    "never expires": Planted(SENDER, "leases_.lapsed(now)", "leases_.lapsed(0)", "outlived its timeout"),
    "ends at the first commit": Planted(
        SENDER, "length(request->reports) >= receiver.group_size", "true", "before its readers committed"
    ),
    "keeps withdrawn claims": Planted(
        SENDER, "if (!request || !request->claim_of(receiver)) return;", "return;", "still holds"
    ),
    "confirms a revoked chunk intact": Planted(
        PACKER,
        "!chunk->revoked});\n    }\n    if (chunk->revoked || message.again)",
        "true}); } if (message.again)",
        "wrong byte|ChecksumError",
    ),
    "lets a repeat overtake a spoilt chunk": Planted(UNPACKER, " && spoilt_.empty()", "", "wrong byte|ChecksumError"),
    "counts a chunk before it is confirmed": Planted(
        UNPACKER, "if (!unconfirmed_.count(chunk.message.tag)) count", "count", "wrong byte|ChecksumError"
    ),
    "ends before its jobs let go": Planted(
        RECEIVER,
        "request.writes->finish();",
        "environment_.end(transfer);",
        "while its blocks are the caller's",
    ),
    "releases a chunk before it is read": Planted(
        UNPACKER, "chunk->slot = slot->address;", "chunk->slot = slot->address; release(*chunk);", "wrong byte"
    ),
    "leaks the slots of a lost receiver": Planted(
        PACKER,
        "for (const auto& [tag, chunk] : lent_) free(*chunk);",
        "if (!lent_.empty()) new auto(shared_from_this());",  # or its destructor would free them
        "leaked a slot|is never released",
    ),
    "never takes a slot back": Planted(
        PACKER, "if (!chunk->slot.revocable || chunk->revoked) continue;", "continue;", "held up a healthy one"
    ),
    "takes a backlog for a stall": Planted(
        RECEIVER, "if (moves) progressed(request);", "", "backlog on a link that moves failed"
    ),
}
