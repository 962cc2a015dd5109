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
    trials = []
    for trial in doctor.trials(sum(name.startswith("cuda:") for name in facts["gpus"])):
        trials.append(trial)
        if not as_json:
            moved = f"{trial.bytes_verified >> 20} MiB verified, by " if trial.status == "ok" else ""
            print(f"  {trial.backend:<11} {trial.memory:<4} {trial.status}: {moved}{trial.detail}", flush=True)
    failed = [f"{trial.backend} on {trial.memory} memory" for trial in trials if trial.status == "failed"]
    if as_json:
        report = {"format": doctor.FORMAT, "ok": not failed, **facts, "backends": list(map(asdict, trials))}
        print(json.dumps(report, indent=2))
    if failed:
        raise KVFerryError(f"these backends are installed but do not work: {', '.join(failed)}")
