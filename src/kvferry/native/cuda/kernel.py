"""Builds the copy kernel at run time. `python -m kvferry.native.cuda.kernel` checks that it compiles, with no GPU."""

import os
import subprocess
import sys
from functools import cache
from typing import Any

from kvferry.errors import BackendError
from kvferry.native.cuda.driver import call, cu, device
from kvferry.native.cuda.packages import reporting_mismatches


@cache
def compile_for(architecture: int) -> bytes:
    """In a child process, which takes NVRTC's 70 MB away with it."""
    command = [sys.executable, "-m", "kvferry.native.cuda.compiler", str(architecture)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    _, magic, rest = result.stdout.partition(b"\x7fELF")  # start-up hooks may have printed first
    if result.returncode or not magic:
        raise BackendError(
            f"cannot build the copy kernel for sm_{architecture}: {result.stderr.decode(errors='replace')}"
        )
    return magic + rest


@reporting_mismatches()
def describe(ordinal: int, max_sms: int | None) -> tuple[int, int, int]:
    """The loaded kernel, as the struct of csrc/copy/cuda/copier.h. One block fills an SM."""
    num_sms = device(ordinal).attribute("MULTIPROCESSOR_COUNT")
    allowed = num_sms - num_sms // 4 if max_sms is None else max_sms or num_sms
    return ordinal, int(_load(ordinal)), min(num_sms, allowed)


@cache
def _load(ordinal: int) -> Any:
    gpu = device(ordinal)
    cubin = compile_for(10 * gpu.attribute("COMPUTE_CAPABILITY_MAJOR") + gpu.attribute("COMPUTE_CAPABILITY_MINOR"))
    with gpu:
        function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), b"kvferry_copy")
        call(cu.cuFuncLoad, function)  # a lazy load at the first launch would wait for the engine's kernels
        return function


if __name__ == "__main__":
    for target in (80, 90, 100):
        print(f"sm_{target}: {len(compile_for(target))} bytes")
