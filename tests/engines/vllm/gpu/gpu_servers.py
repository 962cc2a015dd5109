"""vLLM servers that share one GPU."""

import json
import os
from pathlib import Path

from tests.engines.vllm.servers import ENVIRONMENT, Setup

_FLAGS = (
    "--skip-tokenizer-init --max-model-len=8704 --max-num-seqs=32 --disable-uvicorn-access-log"
    f" --gpu-memory-utilization=0.02 --kv-cache-memory-bytes={256 << 20}"
)


def on_gpu(extension, **environment):
    """`extension` is the file and the name of a class for vLLM to mix into its worker."""
    file, name = Path(extension[0]), extension[1]
    path = [str(file.parent), str(Path(__file__).parent.parent), ENVIRONMENT["PYTHONPATH"]]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment |= {"PYTHONPATH": os.pathsep.join(path), "VLLM_SERVER_DEV_MODE": "1"}
    return Setup(f"{_FLAGS} --worker-extension-cls={file.stem}.{name}", environment)


def post(server, path, body=None):
    status, text = server.call(path, body or {})
    if status != 200:
        raise RuntimeError(f"{path}: HTTP {status}: {text}")
    return text


def in_worker(server, method, *arguments):
    """Call a method of the worker's extension. The arguments are strings."""
    return json.loads(post(server, "/collective_rpc", {"method": method, "args": arguments}))["results"][0]
