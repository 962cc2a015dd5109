"""Chooses among the workers of one section."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvferry.deployment import serving_keys
from kvferry.serve.http import ApiError
from kvferry.serve.link import Link


class Router:
    def __init__(self, links: Sequence[Link], policy: serving_keys.Router) -> None:
        self.links = links
        self._policy = policy
        self._queue = list(links)
        """Least recently chosen first."""

    def healthy(self) -> list[Link]:
        if links := [link for link in self._queue if link.healthy]:
            return links
        raise ApiError(503, f"no {self.links[0].role} worker is healthy", "no_worker")

    @contextmanager
    def choose(self, tokens: int, tried: set[Link]) -> Iterator[Link]:
        """A worker, loaded with the request for the length of the block. One in `tried` is a last resort."""
        link = min(self.healthy(), key=lambda link: (link in tried, self._load(link)))
        tried.add(link)
        self._queue.remove(link)
        self._queue.append(link)
        link.requests += 1
        link.tokens += tokens
        try:
            yield link
        finally:
            link.requests -= 1
            link.tokens -= tokens

    def _load(self, link: Link) -> int:
        if self._policy.type == "round_robin":
            return 0
        return link.tokens if self._policy.use_tokens else link.requests
