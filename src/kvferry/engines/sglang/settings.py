"""A rank's settings, from SGLang's own, then kvferry's variables, then KVFERRY_SGLANG_CONFIG."""

import logging
import os
from dataclasses import replace

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_observability, get_parallel, get_serving

from kvferry import TransceiverConfig, UsageError
from kvferry.config import check_advertised_port, environment_settings, is_wildcard, read_model_identity
from kvferry.engines.rank_config import config_of_rank
from kvferry.host_port import is_loopback
from kvferry.sglang_settings import VARIABLE, read_variable


def check_server(is_prefill: bool) -> None:
    parallel, disagg = get_parallel(), get_disagg()
    refused = {
        "--dp-size on prefill: use --attn-dp-size, or a server for each replica": is_prefill and parallel.dp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
        "--max-ep-size: the ranks of an instance are fixed": parallel.max_ep_size,
        "--enable-memory-saver: peers map the pool": get_exec().features.enable_memory_saver,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        f"--disaggregation-enable-kv-checksum: set checksums in {VARIABLE}": disagg.disaggregation_enable_kv_checksum,
        "SGLANG_DISAGG_STAGING_BUFFER: it stages by itself": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
    }
    for what, is_set in refused.items():
        if is_set:
            raise UsageError(f"kvferry does not support {what}")
    if disagg.disaggregation_ib_device:
        logging.getLogger("kvferry").warning("kvferry takes no --disaggregation-ib-device: set UCX_NET_DEVICES")


def num_ranks() -> int:
    """Those of all replicas, as for the `rank` of `read`."""
    parallel = get_parallel()
    return int(parallel.dp_size * parallel.pp_size * parallel.tp_size)


def read(is_prefill: bool, rank: int = 0) -> tuple[TransceiverConfig, str | None]:
    """The config of a rank on this node, and the operator's `model_identity`."""
    given = environment_settings() | read_variable(os.environ)
    label = read_model_identity(given)
    given.pop("model_identity", None)
    own_address = os.environ.get("SGLANG_HOST_IP") or "auto"
    host = given.get("host", own_address if get_parallel().node_rank else get_serving().host)
    timeouts = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT, envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT
    bootstrap_port = get_disagg().disaggregation_bootstrap_port
    defaults = {
        "host": host,
        "port": bootstrap_port if is_prefill and num_ranks() == 1 else 0,  # so that `advertise_port` has its port
        "advertise_host": own_address if is_wildcard(str(host)) else None,
        "timeout_s": max((timeout.get() for timeout in timeouts if timeout.is_set()), default=300),
        "tracing": get_observability().enable_trace,
    }
    shared = TransceiverConfig(**defaults | given)
    _check_addresses(shared, is_prefill)
    config = config_of_rank(shared, rank, num_ranks())
    if is_prefill and rank == 0:
        config = replace(config, port=bootstrap_port)
    return config, label


def _check_addresses(config: TransceiverConfig, is_prefill: bool) -> None:
    advertised, bootstrap_port = config.advertise_host or config.host, get_disagg().disaggregation_bootstrap_port
    if get_parallel().nnodes > 1 and advertised != "auto" and is_loopback(advertised):
        raise UsageError(f"this server is on several nodes, but kvferry would listen on {advertised}: change --host")
    check_advertised_port(config)
    if is_prefill and 0 < config.port < bootstrap_port < config.port + num_ranks():
        raise UsageError(
            f"port {config.port} in {VARIABLE} gives rank {bootstrap_port - config.port} the first rank's "
            f"--disaggregation-bootstrap-port: set both to {bootstrap_port}"
        )
