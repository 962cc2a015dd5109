"""Move a request's KV cache from the ranks that prefilled it to the ranks that decode it."""
