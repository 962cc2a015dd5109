"""An offloading connector that runs on a CPU, where vLLM's OffloadingConnector does not. Only vLLM imports this."""

from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class SlowOffloader(ExampleConnector):
    """vLLM's store on disk. Like a real offloader it keeps a finished request's blocks: while a file `hold` exists."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._saving = set()

    def request_finished(self, request, block_ids):
        return True, None

    def get_finished(self, finished_req_ids):
        self._saving |= finished_req_ids
        if Path(self._storage_path, "hold").exists():
            return None, None
        saved, self._saving = self._saving, set()
        return saved, None
