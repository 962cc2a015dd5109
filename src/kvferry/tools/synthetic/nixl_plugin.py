"""Tries whether one of NIXL's plugins starts on this machine."""

from contextlib import closing

from kvferry.backends.nixl.agent import Agent
from kvferry.errors import KVFerryError
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote
from kvferry.tools.synthetic.worker import Worker


def why_unusable(plugin: str) -> str | None:
    """None if it starts. It is tried in another process, since a plugin may crash or leave threads behind."""
    with Worker("trial", env={"NIXL_LOG_LEVEL": "FATAL"}) as worker:
        try:
            worker.call(_start, plugin)
        except KVFerryError as error:
            return str(error).removeprefix(f"{worker.name}: ")
    return None


@remote
def _start(host: RankHost, plugin: str) -> None:
    with closing(Agent(plugin, loopback=True, device=None)) as agent:
        agent.metadata()  # fails under a plugin for storage
