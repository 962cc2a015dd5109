"""Which CUDA packages suit this machine's driver. It imports none of them.

A driver runs what was built for its own major version of CUDA or an earlier one.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, distribution, version

from kvferry.errors import BackendError
from kvferry.native.gpus import driver_version

log = logging.getLogger("kvferry")

_OLDEST, _NEWEST = 12, 13  # the major versions that have extras


def install_command(extra: str) -> str:
    """The command that installs the extra `cuda`, `nixl` or `ucx`, in the form that suits the driver."""
    driver = driver_version()
    if driver and extra == "cuda":
        extra = f"cuda{_extras_major(driver)}"
    elif driver and extra == "ucx":
        extra = f"ucx-cuda{_extras_major(driver)}"
    return f"pip install 'kvferry[{extra}]'"


def mismatches() -> dict[str, str]:
    """For each installed package that cannot work with the driver or with the bindings: why, and the cure."""
    driver = driver_version()
    if not driver:
        return {}
    bindings, nvrtc = _majors("cuda-bindings"), _majors("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    packages = {
        "cuda-bindings": (bindings, install_command("cuda")),
        "NVRTC": (nvrtc, install_command("cuda")),
        "nixl": (_builds("nixl"), install_command("nixl")),
        "ucxx": (_builds("ucxx"), f"pip uninstall ucxx-cu{_NEWEST}, then {install_command('ucx')}"),
        "torch": (_torch_majors(), f"install a build of torch for CUDA {driver[0]}"),
    }
    found = {}
    for name, (majors, command) in packages.items():
        if majors and min(majors) > driver[0]:
            cure = command if driver[0] >= _OLDEST else "upgrade the driver"
            found[name] = f"is for CUDA {min(majors)}, but the driver supports only {driver[0]}.{driver[1]}: {cure}"
    if bindings and nvrtc and not bindings & nvrtc:
        cause = f"is for CUDA {max(nvrtc)}, but cuda-bindings loads that of CUDA {max(bindings)}"
        found.setdefault("NVRTC", f"{cause}: {install_command('cuda')}")
    return found


@contextmanager
def reporting_mismatches() -> Iterator[None]:
    """For setting a GPU up. If that fails, the BackendError begins with any `mismatches`. If not, they are logged."""
    causes = "; ".join(f"{name} {text}" for name, text in mismatches().items())
    try:
        yield
    except (BackendError, RuntimeError) as error:  # the bindings raise the latter for a function that the driver lacks
        if causes:
            raise BackendError(f"{causes} ({error})") from error
        raise
    if causes:
        log.warning("%s", causes)


def _extras_major(driver: tuple[int, int]) -> int:
    return _OLDEST if driver[0] <= _OLDEST else _NEWEST


def _majors(*names: str) -> set[int]:
    """The major versions of those that are installed."""
    found = set()
    for name in names:
        with suppress(PackageNotFoundError):
            found.add(int(version(name).partition(".")[0]))
    return found


def _builds(name: str) -> set[int]:
    """For a package that has a wheel for each CUDA."""
    return {major for major in (_OLDEST, _NEWEST) if _majors(f"{name}-cu{major}")}


def _torch_majors() -> set[int]:
    """Only that file tells: the version of a wheel from PyPI names no CUDA."""
    try:
        source = distribution("torch").locate_file("torch/version.py").read_text()
    except (PackageNotFoundError, OSError):
        return set()
    return {int(major) for major in re.findall(r"^cuda\b.*= '(\d+)", source, re.MULTILINE)}
