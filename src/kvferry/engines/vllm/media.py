"""A request's images, video and audio: their name in a ticket, and a decode request that comes without them."""

import hashlib
import hmac
import secrets
from typing import Any

from kvferry.engines.fingerprint import as_bytes
from kvferry.engines.ticket import Media, TicketError

_NUM_PROBED = 1024
# A client that knew a salt could give its own blocks that name. The key would not do: it may change between samples.
_SALT_SECRET = secrets.token_bytes(32)


def describe(request: Any, vllm_config: Any) -> Media | None:
    """Without its processor cache, this server or its peer may number the media, so then their contents count."""
    if not request.mm_features:
        return None
    by_content = _has_data(request, vllm_config) and _lacks_processor_cache(vllm_config)
    return Media(_digest(request, by_content=by_content), end_of_media(request))


def check(request: Any, media: Media | None, vllm_config: Any) -> None:
    """Raise TicketError unless these are the request's media, whichever way prefill has named them."""
    if not media and not request.mm_features:
        return
    has_data = _has_data(request, vllm_config)
    is_numbered = has_data and numbers_media(vllm_config)
    if media and not is_numbered and media.digest == _digest(request, by_content=False):
        return
    if media and has_data and media.digest == _digest(request, by_content=True):
        return
    hint = ", or prefill lacks this server's --mm-processor-cache-gb 0" if is_numbered else ""
    raise TicketError(f"the ticket was issued for another prompt's media{hint}")


def end_of_media(request: Any) -> int:
    """The position after the last token of any of them, or 0."""
    return max((feature.mm_position.offset + feature.mm_position.length for feature in request.mm_features), default=0)


def has_placeholders(request: Any) -> bool:
    """Dynamo gives decode one repeated number as a Qwen model's embeddings, so that only their shape is right."""
    for feature in request.mm_features:
        for name, field in (feature.data or {}).items():
            if name.endswith("_embeds") and hasattr(field.data, "flatten"):
                values = field.data.flatten()
                sample = values[:: len(values) // _NUM_PROBED + 1]
                if len(sample) > 1 and (sample == sample[0]).all():
                    return True
    return False


def add_salt(request: Any, media: Media) -> None:
    """From now on the request shares blocks of the prefix cache only with those that stand for this media too."""
    salt = hmac.digest(_SALT_SECRET, media.digest.encode(), "sha256").hex()
    if (request.cache_salt or "").startswith(salt):  # at an earlier attempt of its stream
        return
    request.cache_salt = f"{salt}:{request.cache_salt or ''}"
    request.block_hashes.clear()
    request.update_block_hashes()


def _has_data(request: Any, vllm_config: Any) -> bool:
    """A cache may hold an item back, or give its address. With an encoder elsewhere, it may hold only its sizes."""
    items = [feature.data for feature in request.mm_features]
    if not items or any(item is None or "address" in item for item in items):
        return False
    return not vllm_config.ec_transfer_config


def _lacks_processor_cache(vllm_config: Any) -> bool:
    return bool(vllm_config.model_config.multimodal_config.mm_processor_cache_gb == 0)


def numbers_media(vllm_config: Any) -> bool:
    """With both its caches off, vLLM names an image by a counter of its own process, and not by a hash."""
    return _lacks_processor_cache(vllm_config) and not vllm_config.cache_config.enable_prefix_caching


def _digest(request: Any, *, by_content: bool) -> str:
    parts = []
    for feature in request.mm_features:
        name = _hash_item(feature.data) if by_content else feature.identifier
        parts.append(f"{feature.mm_position.offset}:{name}")
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def _hash_item(fields: Any) -> str:
    return ",".join(f"{name}={_hash_data(fields[name].data)}" for name in sorted(fields))


def _hash_data(data: Any) -> str:
    """Of all the bytes of a tensor, or of nested lists of them."""
    import torch

    if isinstance(data, list | tuple):
        return f"[{','.join(map(_hash_data, data))}]"
    if not isinstance(data, torch.Tensor):
        return repr(data)
    content = as_bytes(data.cpu()).numpy()
    return f"{list(data.shape)}{hashlib.sha256(content).hexdigest()}"
