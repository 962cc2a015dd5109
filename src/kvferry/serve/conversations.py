"""What the workers of one section hold of recent conversations, as far as the front end has seen."""

from collections import OrderedDict

from kvferry.serve.prefix_table import Entry, Match, PrefixTable
from kvferry.serve.turn import Turn
from kvferry.serve.worker_client import WorkerClient

Found = tuple[WorkerClient, Match]


class Conversations:
    """A worker's table is dropped when it leaves, and when it has stopped answering, since it may have restarted."""

    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        self._tables: dict[WorkerClient, PrefixTable] = {}
        self._incarnations: dict[WorkerClient, object] = {}
        """Each worker's, when its table was begun."""
        self._pins: OrderedDict[bytes, object] = OrderedDict()
        """By a conversation's id, the incarnation of its worker. Least recently used first."""

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._live_tables().values())

    def find(self, turn: Turn) -> list[Found]:
        """A few matches from each worker, among them its longest. The longest of all come first."""
        tables = self._live_tables().items()
        found = [(worker, match) for worker, table in tables if table for match in table.matches(turn.prompt)]
        return sorted(found, key=lambda pair: pair[1].length, reverse=True)

    def add(self, worker: WorkerClient, turn: Turn) -> None:
        """The turn takes the place of the one before it."""
        text, opening_length = turn.prompt + turn.answer, len(turn.prompt)
        found = [pair for pair in self.find(turn) if pair[1].is_same_conversation]
        # In plain text, a new question behind a known preamble looks like a next turn that has dropped the answer.
        openings = [match.entry.opening_length for _, match in found if turn.is_chat or _has_the_answer(match)]
        if previous := next((pair for pair in found if pair[1].is_next_turn), None):
            self._tables[previous[0]].remove(previous[1].entry)
        if worker not in self._tables:
            self._tables[worker] = PrefixTable(self._max_sessions, worker.prefix_cache.max_tokens)
            self._incarnations[worker] = worker.incarnation
        self._tables[worker].add(Entry(text, len(turn.prompt), next(iter(openings), opening_length), turn.ticket))

    def take_ticket(self, turn: Turn, receiver: WorkerClient) -> str | None:
        """That of the turn before. A ticket is good once, so a prompt that would use little of one leaves it."""
        found = [pair for pair in self.find(turn) if pair[1].entry.ticket and pair[0] not in receiver.cut_off_from]
        previous = [pair for pair in found if pair[1].is_next_turn]
        edited = [pair for pair in found if _keeps_half(pair[1])]
        for worker, match in previous or edited:
            return self._tables[worker].take_ticket(match.entry)
        return None

    def pin(self, conversation: bytes, worker: WorkerClient) -> None:
        self._pins[conversation] = worker.incarnation
        self._pins.move_to_end(conversation)
        if len(self._pins) > self._max_sessions:
            self._pins.popitem(last=False)

    def is_pinned(self, conversation: bytes, worker: WorkerClient) -> bool:
        return self._pins.get(conversation) is worker.incarnation

    def forget(self, worker: WorkerClient) -> None:
        self._tables.pop(worker, None)
        self._incarnations.pop(worker, None)

    def _live_tables(self) -> dict[WorkerClient, PrefixTable]:
        for worker, incarnation in list(self._incarnations.items()):
            if not worker.answers or worker.incarnation is not incarnation:
                self.forget(worker)
        return self._tables


def _has_the_answer(match: Match) -> bool:
    return match.length > match.entry.prompt_length and match.length == len(match.entry.text)


def _keeps_half(match: Match) -> bool:
    """Of all that followed the conversation's opening."""
    return 2 * match.length > match.entry.opening_length + len(match.entry.text)
