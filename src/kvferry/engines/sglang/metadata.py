"""What goes with a cache: the first token, its log-probabilities and a drafter's inputs. Each request has a row."""

from typing import Any

import msgspec
import numpy as np
import torch

from kvferry import PeerIncompatibleError
from kvferry.engines.rooms import FIRST_TOKEN, SampledToken

_ROWS = "sglang.rows"
_FOR_DRAFTS = ("output_topk_p", "output_topk_index", "output_hidden_states", "output_dsa_topk_indices")
"""Decode's drafter only guesses worse without these, so prefill may have another drafter, or none."""


class MetadataRows:
    def __init__(self, buffers: Any) -> None:
        tensors = {name: value for name, value in vars(buffers).items() if isinstance(value, torch.Tensor)}
        self._buffers = buffers
        self._rooms = tensors.pop("bootstrap_room").numpy()
        self._bytes = {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}

    def aux(self, row: int) -> dict[str, Any]:
        return {_ROWS: {name: data[row].tobytes() for name, data in self._bytes.items()}}

    def write(self, row: int, aux: dict[str, Any], req: Any) -> None:
        """Raises PeerIncompatibleError if `aux` lacks what the request needs."""
        try:
            if _ROWS in aux:
                self._copy(row, msgspec.convert(aux[_ROWS], dict[str, bytes]))
            else:
                self._make_up(row, msgspec.convert(aux.get(FIRST_TOKEN), SampledToken), req)
        except (msgspec.ValidationError, RuntimeError) as error:
            raise PeerIncompatibleError(f"SGLang's decode needs the first token from prefill: {error}") from error
        if not 0 <= self._buffers.output_ids[row, 0] < req.vocab_size:
            raise PeerIncompatibleError("prefill's first token is not in the vocabulary")
        self._rooms[row, 0] = req.bootstrap_room

    def _copy(self, row: int, sent: dict[str, bytes]) -> None:
        for name, data in self._bytes.items():
            nbytes = len(sent.get(name, b""))
            if nbytes == len(data[row]):
                data[row] = np.frombuffer(sent[name], np.uint8)
            elif name not in _FOR_DRAFTS:
                raise PeerIncompatibleError(f"{name} has {nbytes} bytes on prefill and {len(data[row])} on decode")

    def _make_up(self, row: int, token: SampledToken, req: Any) -> None:
        buffers = self._buffers
        num_top = req.logprob.top_logprobs_num if req.return_logprob else 0
        lacks_logprobs = req.return_logprob and (token.logprob is None or len(token.top_logprobs) < num_top)
        if lacks_logprobs or req.return_sampling_mask:
            raise PeerIncompatibleError("prefill sent fewer log-probabilities than this request asks for")
        for name, data in self._bytes.items():
            if name not in _FOR_DRAFTS:
                data[row] = 0
        buffers.output_ids[row, 0] = buffers.output_token_logprobs_idx[row, 0] = token.id
        buffers.output_token_logprobs_val[row, 0] = token.logprob or 0.0
        for place, (id, logprob) in enumerate(token.top_logprobs[:num_top]):
            buffers.output_top_logprobs_idx[row, place] = id
            buffers.output_top_logprobs_val[row, place] = logprob
