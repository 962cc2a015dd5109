"""A rank's settings, from SGLang's own and from KVFERRY_SGLANG_CONFIG."""

import logging
import os

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_serving

from kvferry import TransceiverConfig, UsageError
from kvferry.backends.fabric import is_loopback
from kvferry.config import read_model_identity
from kvferry.sglang_settings import VARIABLE, read_variable

WILDCARDS = ("0.0.0.0", "::")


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


def read(takes_bootstrap_port: bool) -> tuple[TransceiverConfig, str | None]:
    """The Transceiver's config, and the operator's `model_identity`."""
    given = read_variable(os.environ)
    label = read_model_identity(given)
    given.pop("model_identity", None)
    own_address = os.environ.get("SGLANG_HOST_IP") or "auto"
    host = given.get("host", own_address if get_parallel().node_rank else get_serving().host)
    timeouts = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT, envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT
    defaults = {
        "host": host,
        "advertise_host": own_address if host in WILDCARDS else None,
        "port": get_disagg().disaggregation_bootstrap_port if takes_bootstrap_port else 0,
        "timeout_s": max((timeout.get() for timeout in timeouts if timeout.is_set()), default=300),
    }
    config = TransceiverConfig(**defaults | given)
    advertised = config.advertise_host or config.host
    if get_parallel().nnodes > 1 and advertised != "auto" and is_loopback(advertised):
        raise UsageError(f"this server is on several nodes, but kvferry would listen on {advertised}: change --host")
    return config, label
