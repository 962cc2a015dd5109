"""Builds the copy kernel at run time. `python -m kvferry.copy.cuda.kernel` checks that it compiles, with no GPU."""

from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from kvferry.copy.cuda.driver import call, cu, device
from kvferry.errors import BackendError

THREADS = 512


@cache
def compile_for(architecture: int) -> bytes:
    source = files(__package__).joinpath("kernel.cu").read_bytes()
    try:
        program = call(nvrtc.nvrtcCreateProgram, source, b"kernel.cu", 0, [], [])
    except RuntimeError as error:
        raise BackendError(
            "NVRTC, which builds the copy kernel, is missing: pip install 'cuda-toolkit[nvrtc]'"
        ) from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])
        if status:
            output = b" " * call(nvrtc.nvrtcGetProgramLogSize, program)
            call(nvrtc.nvrtcGetProgramLog, program, output)
            raise BackendError(f"the copy kernel does not compile for sm_{architecture}:\n{output.decode()}")
        cubin = b" " * call(nvrtc.nvrtcGetCUBINSize, program)
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def load(ordinal: int) -> Any:
    gpu = device(ordinal)
    cubin = compile_for(10 * gpu.attribute("COMPUTE_CAPABILITY_MAJOR") + gpu.attribute("COMPUTE_CAPABILITY_MINOR"))
    with gpu:
        function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), b"kvferry_copy")
        call(cu.cuFuncLoad, function)  # a lazy load at the first launch would wait for the engine's kernels
        return function


if __name__ == "__main__":
    for target in (80, 90, 100):
        print(f"sm_{target}: {len(compile_for(target))} bytes")
