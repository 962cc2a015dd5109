"""`python -m kvferry.native.cuda.compiler 90` writes the copy kernel for sm_90 to standard output. It needs no GPU."""

import sys
from importlib.resources import files

from cuda.bindings import nvrtc

from kvferry.native.cuda.driver import call
from kvferry.native.cuda.packages import install_command


def main(architecture: str) -> None:
    source = files(__package__).joinpath("kernel.cu").read_bytes()
    try:
        program = call(nvrtc.nvrtcCreateProgram, source, b"kernel.cu", 0, [], [])
    except RuntimeError as error:
        sys.exit(f"NVRTC is missing: {install_command('cuda')} ({error})")
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])
    if status:
        output = b" " * call(nvrtc.nvrtcGetProgramLogSize, program)
        call(nvrtc.nvrtcGetProgramLog, program, output)
        sys.exit(output.decode())
    cubin = b" " * call(nvrtc.nvrtcGetCUBINSize, program)
    call(nvrtc.nvrtcGetCUBIN, program, cubin)
    sys.stdout.buffer.write(cubin)


if __name__ == "__main__":
    main(sys.argv[1])
