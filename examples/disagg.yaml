# Two pipeline stages of TP2 prefill in chunks; four attention-DP ranks decode, with larger blocks.
model: deepseek-v3-lite
context_servers:
  tensor_parallel_size: 2
  pipeline_parallel_size: 2
  enable_chunked_prefill: true
  cache_transceiver_config: {backend: DEFAULT}
generation_servers:
  tensor_parallel_size: 4
  enable_attention_dp: true
  kv_cache_config: {tokens_per_block: 64}
  cache_transceiver_config: {backend: DEFAULT}
