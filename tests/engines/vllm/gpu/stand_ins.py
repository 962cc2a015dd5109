"""Lets MiniMax-M3 run where FlashInfer is not installed. It takes only its norm from there, which touches no cache.

Import it in the worker, before the model runs.
"""

import importlib.util

import torch


def gemma_norm(self, x, residual=None):
    if residual is not None:
        x = residual = x + residual
    normed = torch.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.variance_epsilon).to(x.dtype)
    return normed if residual is None else (normed, residual)


if importlib.util.find_spec("flashinfer") is None:
    from vllm.models.minimax_m3.nvidia.model import MiniMAXGemmaRMSNorm

    MiniMAXGemmaRMSNorm.forward = gemma_norm
