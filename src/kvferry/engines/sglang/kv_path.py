"""The route of `engines/kv_path.py` on SGLang's HTTP server. A hung step is left to SGLang's own watchdog."""

import logging
from functools import cached_property
from typing import Any

from sglang.srt.entrypoints.server_utils import UvicornAccessLogFilter
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving

from kvferry import TransceiverConfig
from kvferry.engines.kv_path import ROUTE, KvPathMiddleware, Scope
from kvferry.engines.sglang import settings
from kvferry.host_port import join_host_port
from kvferry.transfer.control.node_address import with_node_address


class KvPath(KvPathMiddleware):
    def api_keys(self, scope: Scope) -> list[str]:
        return [get_serving().api_key] if get_serving().api_key else []

    def config(self, scope: Scope) -> TransceiverConfig:
        return self._configs[0]

    def addresses(self, scope: Scope) -> list[str]:
        """Those that the settings fix: this process is not told which free ports the ranks have taken."""
        fixed = [config for config in self._configs if config.port]
        return [join_host_port(rank.advertise_host or rank.host, rank.advertise_port or rank.port) for rank in fixed]

    @cached_property
    def _configs(self) -> list[TransceiverConfig]:
        is_prefill = get_disagg().disaggregation_mode == "prefill"
        num_known = settings.num_ranks() if get_parallel().nnodes == 1 else 1  # other nodes have hosts of their own
        return [with_node_address(settings.read(is_prefill, rank)[0]) for rank in range(num_known)]


def add_route(app: Any) -> None:
    """With several tokenizer workers the app has started by now, and takes middleware only round its router."""
    app.router.middleware_stack = KvPath(app.router.middleware_stack)
    logging.getLogger("uvicorn.access").addFilter(UvicornAccessLogFilter([ROUTE]))
