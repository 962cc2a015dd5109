"""`kvferry generate`"""

import json
import os
import time
from typing import Annotated

import typer

from kvferry.config import drop_environment_settings
from kvferry.cores import num_cores
from kvferry.errors import UsageError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(
    prompt: Annotated[str, typer.Argument(help="What to ask. A chat model gets it as the user's turn.")],
    model: Annotated[str, typer.Option(help="A Hugging Face hub id, or a folder.")] = DEFAULT_MODEL,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    backend: Annotated[str, typer.Option(help="auto, shm, cuda_ipc, tcp, nixl or ucx.")] = "auto",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object at the end.")] = False,
    aggregated: Annotated[bool, typer.Option("--aggregated", help="Prefill and decode in one process.")] = False,
) -> None:
    """Prefill a prompt in one process, move its KV cache, and stream the answer from another."""
    from kvferry import TransceiverConfig
    from kvferry.backends.registry import names
    from kvferry.engines import require
    from kvferry.engines.transformers.settings import EngineSettings, ModelSource

    drop_environment_settings()
    if not prompt.strip():
        raise UsageError("the prompt is empty")
    if prompt.encode(errors="replace").decode() != prompt:
        raise UsageError("the prompt is not valid UTF-8")
    if backend not in ("auto", *names()):
        raise UsageError(f"unknown backend {backend!r}; use auto, {', '.join(names())}")
    if aggregated and backend != "auto":
        raise UsageError("--aggregated moves no cache, so it takes no --backend")
    transfer = None if aggregated else TransceiverConfig(backend=backend)
    settings = EngineSettings(ModelSource(model), device=device, transfer=transfer)
    require("hf", "torch", "transformers")
    # On cores that anything else uses, torch is many times slower with a thread on every one.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, num_cores() // 2)))
    began = time.perf_counter()
    from kvferry.engines.transformers.answer import answer

    def show(text: str) -> None:
        if not as_json:
            print(text, end="", flush=True)

    result = answer(prompt, settings, max_tokens, show)
    received = result.received
    if as_json:
        fields = {
            "text": result.text,
            "token_ids": result.token_ids,
            "prompt_tokens": result.num_prompt_tokens,
            "bytes_moved": received.nbytes if received else 0,
            "backend": received.backend if received else None,
        }
        print(json.dumps(fields))
        return
    if received:
        moved = f"{received.nbytes:,} bytes of KV cache over {received.backend} in {received.seconds * 1e3:.1f} ms"
    else:
        moved = "0 bytes: aggregated" if aggregated else "0 bytes: the answer ended at its first token"
    print(
        f"\n\n[{result.num_prompt_tokens} prompt tokens; moved {moved}; "
        f"{len(result.token_ids)} tokens generated; {time.perf_counter() - began:.1f} s in all]"
    )
