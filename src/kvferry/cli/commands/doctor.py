"""`kvferry doctor`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from kvferry.errors import KVFerryError


def command(as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False) -> None:
    """List GPUs, RDMA devices, libraries and limits, and move real bytes through each backend."""
    from kvferry.tools import doctor

    facts = {"libraries": doctor.libraries(), "gpus": doctor.gpus(), "rdma": doctor.rdma(), "limits": doctor.limits()}
    if not as_json:
        for section, lines in facts.items():
            print(section, *(f"  {name:<16} {text}" for name, text in lines.items()), sep="\n")
        print("backends", flush=True)
    checks = []
    for check in doctor.check_backends():
        checks.append(check)
        if not as_json:
            moved = f"{check.bytes_verified >> 20} MiB verified, by " if check.status == "ok" else ""
            print(f"  {check.backend:<11} {check.memory:<4} {check.status}: {moved}{check.detail}", flush=True)
    failed = [f"{check.backend} on {check.memory} memory" for check in checks if check.status == "failed"]
    if as_json:
        report = {"format": doctor.FORMAT, "ok": not failed, **facts, "backends": list(map(asdict, checks))}
        print(json.dumps(report, indent=2))
    if failed:
        raise KVFerryError(f"these backends are installed but do not work: {', '.join(failed)}")
