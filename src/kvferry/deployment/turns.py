"""Checks the settings by which decode keeps a turn for the next one's prefill."""

from collections.abc import Iterator, Sequence

from kvferry.deployment.description import Side
from kvferry.deployment.schema import Reader
from kvferry.errors import UsageError
from kvferry.vllm_settings import TurnSettings


def check_turn_settings(reader: Reader, side: Side) -> None:
    """The connector reads the others only with `bidirectional_kv_xfer`."""
    block = side.servers.cache_transceiver_config
    if not block.bidirectional_kv_xfer:
        return
    for key, value in block.turn_settings.items():
        try:
            TurnSettings(**{key: value})
        except UsageError as error:
            reader.error(side.path_of(f"cache_transceiver_config.{key}"), str(error).removeprefix(f"{key} "))


def turn_warnings(sides: Sequence[Side]) -> Iterator[str]:
    roles = [side.role for side in sides if side.servers.cache_transceiver_config.bidirectional_kv_xfer]
    if 0 < len(roles) < len(sides):
        yield f"warning: bidirectional_kv_xfer is set on {roles[0]} alone, so no turn is reused; set it on both sides"
