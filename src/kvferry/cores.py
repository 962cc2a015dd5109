"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def num_cores() -> int:
    """Those that it may run on, or fewer under a cgroup's quota, such as a container's CPU limit."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """Of its cgroups and those above them, in whole cores. A container may see only the top of such a path."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    quota, period = _limit(_CGROUPS / controllers / group, is_version_1=bool(controllers))
                    if int(quota) > 0:
                        yield max(1, math.floor(int(quota) / int(period)))


def _limit(group: Path, is_version_1: bool) -> list[str]:
    if is_version_1:
        return [(group / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period")]
    return (group / "cpu.max").read_text().split()
