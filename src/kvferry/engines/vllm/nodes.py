"""The address and the key of a worker, when the workers of one server may be on several nodes."""

import dataclasses
import hmac
import os
import socket
from contextlib import suppress
from typing import Any, Self

from kvferry.backends.fabric import is_loopback
from kvferry.backends.mapped import machine
from kvferry.config import TransceiverConfig, environment_settings
from kvferry.engines.vllm import settings
from kvferry.engines.vllm.commands import logger
from kvferry.errors import UsageError
from kvferry.keys import Keys, is_in_environment, key_file
from kvferry.transfer.control.address import parse as parse_address

_PASS_THE_KEY = (
    "set the same KVFERRY_KEY, or KVFERRY_KEY_FILE, on every node; under Ray, set it for `vllm serve` "
    "together with VLLM_RAY_EXTRA_ENV_VARS_TO_COPY=KVFERRY_KEY,KVFERRY_KEY_FILE"
)
_USE_AUTO = 'set "host": "auto" in kv_connector_extra_config, so that each worker listens on its own node\'s address'


@dataclasses.dataclass(frozen=True)
class Leader:
    """What rank 0 tells the other workers and the scheduler. It travels on vLLM's own channels."""

    address: str
    network: str
    key_digests: frozenset[str]

    @classmethod
    def at(cls, address: str, keys: Keys) -> Self:
        return cls(address, _network(), _digests(keys))

    def check_keys(self, keys: Keys) -> None:
        """One in common will do, since a changed key file reaches the nodes one by one."""
        if self.key_digests.isdisjoint(_digests(keys)):
            raise UsageError(f"this process holds another kvferry key than worker 0 of its server: {_PASS_THE_KEY}")

    def check_worker(self, config: TransceiverConfig) -> None:
        """Raise UsageError if a worker with this config could not join, or its peers could not reach it."""
        self.check_keys(Keys(config.key))
        if _network() == self.network:
            return
        leader_host = parse_address(self.address).host
        own_host = config.advertise_host or config.host
        for host in (leader_host, own_host):
            if _is_loopback(host):
                raise UsageError(f"this server's workers are on several nodes, but one listens on {host}: {_USE_AUTO}")
        if own_host == leader_host:
            raise UsageError(f"this server's workers are on several nodes, but all claim {own_host}: {_USE_AUTO}")


def worker_config(vllm_config: Any, rank: int) -> TransceiverConfig:
    """The settings of worker `rank`, with this node's address. Call it in that worker."""
    config = settings.rank_config(vllm_config, rank)
    has_host = "host" in environment_settings() | vllm_config.kv_transfer_config.kv_connector_extra_config
    host = config.host if has_host else _default_host(vllm_config)
    server_keys(vllm_config)
    if rank == 0 and not _is_key_given(vllm_config) and (_may_span_nodes(vllm_config) or not _is_loopback(host)):
        logger.warning("KVFERRY_KEY is not set in this worker, so every node needs the same key file, %s", key_file())
    node_host = os.environ.get("VLLM_HOST_IP") or "auto"
    return dataclasses.replace(
        config,
        host=node_host if host == "auto" else host,
        advertise_host=node_host if config.advertise_host == "auto" else config.advertise_host,
    )


def server_keys(vllm_config: Any) -> Keys:
    """The keys of this process. A server that may span nodes never makes one: each node would make its own."""
    if not _is_key_given(vllm_config) and _may_span_nodes(vllm_config) and not key_file().exists():
        raise UsageError(f"no kvferry key reached this process of a server that may span nodes: {_PASS_THE_KEY}")
    return Keys(settings.transceiver_config(vllm_config).key)


def _is_key_given(vllm_config: Any) -> bool:
    return bool(settings.transceiver_config(vllm_config).key) or is_in_environment()


def _default_host(vllm_config: Any) -> str:
    """Where NixlConnector would be reached. Dynamo and Ray's data-parallel engines set its variable for each node."""
    transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
    workers_may_be_apart = _workers_may_be_apart(parallel)
    if host := os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST"):
        # Only NixlConnector's scheduler listens there, so all nodes may have been given the first one's address.
        is_elsewhere = workers_may_be_apart and not _is_own_address(host)
        return "auto" if is_elsewhere or host in ("0.0.0.0", "::") else host
    if workers_may_be_apart and transfer.kv_connector == "NixlConnector":
        return "auto"  # Ray keeps the variable from its workers
    if transfer.is_kv_producer and _is_remote_engine(parallel):
        raise UsageError(f"this server's data-parallel engines are on several nodes, but on loopback: {_USE_AUTO}")
    return TransceiverConfig.host


def _may_span_nodes(vllm_config: Any) -> bool:
    parallel = vllm_config.parallel_config
    return _workers_may_be_apart(parallel) or _is_remote_engine(parallel)


def _workers_may_be_apart(parallel: Any) -> bool:
    return parallel.nnodes > 1 or "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)


def _is_remote_engine(parallel: Any) -> bool:
    """Whether this is a data-parallel engine on another node than the first."""
    return parallel.data_parallel_index > 0 and not _is_own_address(parallel.data_parallel_master_ip)


def _is_loopback(host: str) -> bool:
    with suppress(socket.gaierror):  # a name that only peers can resolve, or that the Transceiver will refuse
        return host != "auto" and is_loopback(host)
    return False


def _is_own_address(host: str) -> bool:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _network() -> str:
    """Equal in two processes that share a loopback interface."""
    return f"{machine().decode()} {os.readlink('/proc/self/ns/net')}"


def _digests(keys: Keys) -> frozenset[str]:
    return frozenset(hmac.digest(key.encode(), b"kvferry vllm server", "sha256").hex() for key in keys.all)
