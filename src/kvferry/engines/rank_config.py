"""The ranks of a server share one config, in which ports and the name stand for the first."""

from dataclasses import replace

from kvferry.config import TransceiverConfig


def config_of_rank(config: TransceiverConfig, rank: int, num_ranks: int) -> TransceiverConfig:
    """Fixed ports count up by rank, and a name that several ranks share gets the rank's number."""
    return replace(
        config,
        port=config.port and config.port + rank,
        advertise_port=config.advertise_port and config.advertise_port + rank,
        name=f"{config.name}/{rank}" if config.name and num_ranks > 1 else config.name,
    )
