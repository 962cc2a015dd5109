"""A plug-in without which SGLang cannot run DP attention on torch's own operators, whatever its transfer backend."""


def register():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
