"""Setting a GPU up through the CUDA driver. Whatever imports `driver` needs the CUDA bindings."""
