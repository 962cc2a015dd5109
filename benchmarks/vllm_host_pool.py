"""A connector for benchmarks alone, which loads into a copy of the cache in host memory that the model never reads.

Processes take turns on a GPU, so a decode that copies on prefill's GPU stops prefill meanwhile. This one does not.
"""

import torch

from kvferry.engines import vllm


class KVFerryConnector(vllm.KVFerryConnector):
    def register_kv_caches(self, kv_caches):
        storages, on_host = {}, {}
        for name, cache in kv_caches.items():
            storage = cache.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.cpu()
            view = storages[storage.data_ptr()], cache.storage_offset(), cache.shape, cache.stride()
            on_host[name] = torch.empty(0, dtype=cache.dtype, device="cpu").set_(*view)
        super().register_kv_caches(on_host)
