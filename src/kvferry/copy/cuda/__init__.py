"""All that talks to the CUDA driver. It is imported only once a caller brings GPU memory or a stream."""
