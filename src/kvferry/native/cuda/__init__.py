"""Setting a GPU up through the CUDA driver. It is imported only once a caller brings GPU memory."""
