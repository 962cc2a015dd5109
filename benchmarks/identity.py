"""The time to fingerprint checkpoints of real models' shapes, and what identity adds to a step and to a request.

The checkpoints are sparse files: whatever the fingerprint reads is written out, and the rest is holes.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

from kvferry.engines import fingerprint
from kvferry.engines.vllm.identity import Origin, RequestIdentity
from kvferry.engines.vllm.worker_identity import WorkerIdentity
from tests.engines.vllm.model_worker import ModelWorker

FILE_BYTES = 5 << 30


def dense(layers, hidden, mlp):
    """Each tensor's name, shape and bytes an element."""
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", (128256, hidden), 2
    shapes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    shapes |= dict.fromkeys(("q_proj", "o_proj"), (hidden, hidden))
    shapes |= dict.fromkeys(("k_proj", "v_proj"), (1024, hidden))
    shapes |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (mlp, hidden))
    for layer in range(layers):
        for name, shape in shapes.items():
            yield f"model.layers.{layer}.{name}.weight", shape, 2


def mixture(layers, hidden, experts):
    yield from dense(layers, hidden, 2048)
    for layer in range(3, layers):
        for expert in range(experts):
            for name in ("gate_proj", "up_proj", "down_proj"):
                prefix = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
                yield f"{prefix}.weight", (2048, hidden), 1
                yield f"{prefix}.weight_scale_inv", (16, hidden // 128), 4


MODELS = {
    "Llama 3 8B": lambda: dense(32, 4096, 14336),
    "Llama 3 70B": lambda: dense(80, 8192, 28672),
    "DeepSeek-V3": lambda: mixture(61, 7168, 256),
    "Kimi K2": lambda: mixture(61, 7168, 384),
}


def write_checkpoint(folder, tensors):
    headers, end = [{}], 0
    for name, shape, itemsize in tensors:
        if end > FILE_BYTES:
            headers.append({})
            end = 0
        begin, end = end, end + math.prod(shape) * itemsize
        headers[-1][name] = {"dtype": "U8", "shape": shape, "data_offsets": (begin, end)}
    sample = fingerprint.Fingerprint()
    sample._count(name for name, _, _ in tensors)
    files = {}
    for index, header in enumerate(headers):
        text = json.dumps(header).encode()
        files |= dict.fromkeys(header, f"model-{index}.safetensors")
        with (folder / f"model-{index}.safetensors").open("wb", buffering=0) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in filter(sample._is_sampled, header):
                begin, end = header[name]["data_offsets"]
                for start, size in fingerprint._windows(name, end - begin):
                    os.pwrite(file.fileno(), os.urandom(size), 8 + len(text) + begin + start)
            os.fsync(file.fileno())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def time_fingerprint(folder, cached):
    for path in [] if cached else folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began, cpu_began = time.perf_counter(), time.process_time()
    WorkerIdentity(ModelWorker(folder), 0, 0, None)
    return time.perf_counter() - began, time.process_time() - cpu_began


def median_times(folder, cached):
    runs = [time_fingerprint(folder, cached) for _ in range(5)]
    wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
    return f"{wall_s:.2f} s ({cpu_s:.2f} s of CPU)"


def microseconds(call):
    return min(timeit.repeat(call, number=1000, repeat=20)) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write the checkpoints, so as to measure that file system")
    parent = parser.parse_args().folder
    print("| Shapes of | GB | Tensors | In the page cache | Not in it |")
    for model, make in MODELS.items():
        tensors = list(make())
        with tempfile.TemporaryDirectory(dir=parent) as name:
            write_checkpoint(Path(name), tensors)
            cold, warm = (median_times(Path(name), cached) for cached in (False, True))
        gigabytes = sum(math.prod(shape) * itemsize for _, shape, itemsize in tensors) / 1e9
        print(f"| {model} | {gigabytes:,.0f} | {len(tensors):,} | {warm} | {cold} |")

    scheduler, origin = RequestIdentity(), Origin()
    config = {f"a_key_of_the_config_{n}": n for n in range(40)}
    worker = ModelWorker()
    worker.vllm_config.model_config.hf_config.to_dict = config.copy
    ranks = [WorkerIdentity(worker, rank, rank, None) for rank in range(8)]
    aux = {key: value for rank in ranks for key, value in rank.stamp(origin).items()}
    step = microseconds(lambda: (scheduler.begin_step(True), ranks[0].begin_step(1)))
    stamp = microseconds(lambda: ranks[0].stamp(origin))
    check = microseconds(lambda: ranks[0].mismatch(origin, {key: bytes(bytearray(data)) for key, data in aux.items()}))
    print(f"A step: {step:.2f} us. An offer: {stamp:.1f} us. A load from 8 ranks: {check:.1f} us.")


if __name__ == "__main__":
    main()
