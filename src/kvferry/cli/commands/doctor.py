"""`kvferry doctor`"""

import json
import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.config import VARIABLES, drop_environment_settings
from kvferry.errors import KVFerryError, UsageError

if TYPE_CHECKING:
    from kvferry.tools.peer_doctor import PeerReport

FORMAT = 1
_TIMEOUT_S, _SHORTEST_S, _LONGEST_S = 5.0, 0.5, 3600.0


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    peer: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Check the KV path to this running rank instead.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="With --peer: the backend of the links. Default: auto.")] = None,
    timeout: Annotated[
        float | None, typer.Option(help=f"With --peer: give up after this many seconds. Default: {_TIMEOUT_S:g}.")
    ] = None,
) -> None:
    """List GPUs, RDMA devices, libraries and limits, and move real bytes through each backend. Or probe a peer."""
    advertised_here = os.environ.get(VARIABLES["advertise_host"], "").strip().strip("[]")
    drop_environment_settings()
    if peer is not None:
        _check_peer(peer, backend or "auto", _TIMEOUT_S if timeout is None else timeout, advertised_here, as_json)
    elif backend is not None or timeout is not None:
        raise UsageError("--backend and --timeout belong to --peer")
    else:
        _check_machine(as_json)


def _check_peer(peer: str, backend: str, timeout_s: float, advertised_here: str, as_json: bool) -> None:
    from kvferry.backends.registry import names
    from kvferry.tools.peer_doctor import PeerCheck
    from kvferry.transfer.control.address import parse_source, port_of

    if not _SHORTEST_S <= timeout_s <= _LONGEST_S:
        raise UsageError(f"--timeout must be from {_SHORTEST_S:g} to {_LONGEST_S:g} seconds, not {timeout_s:g}")
    if backend != "auto" and backend not in names():
        raise UsageError(f"unknown backend {backend!r}; use auto, {', '.join(names())}")
    check = PeerCheck(port_of(parse_source(peer)), backend, timeout_s, advertised_here)
    report = check.report()
    if as_json:
        print(json.dumps({"format": FORMAT, "ok": not report.errors, "peer": asdict(report)}, indent=2))
    else:
        _print_peer(report)
    for error in report.errors:
        print(f"error: {error}", file=sys.stderr)
    if check.is_alive():  # an orderly exit would wait for whatever it hangs in
        sys.stdout.flush()
        os._exit(1 if report.errors else 0)
    if report.errors:
        raise typer.Exit(1)


def _print_peer(report: "PeerReport") -> None:
    print(f"peer {report.source}{': the key is proved' if report.address else ''}")
    for name in ("address", "name", "version", "protocol", "model", "architecture", "memory"):
        if (value := getattr(report, name)) is not None:
            print(f"  {name:<12} {value}")
    if report.ranks:
        print(f"ranks: {sum(bool(rank.address) for rank in report.ranks)} of {len(report.ranks)} have joined")
    for rank in report.ranks:
        outcome = f"ok: {rank.backend} ({rank.transport})" if rank.backend else "failed" if rank.error else "no link"
        print(f"  {rank.rank:<3} {rank.name or rank.address or 'absent'} {outcome}")
        for reason in rank.passed_over:
            print(f"      passed over {reason}")
    for notice in report.notices:
        print(f"note: {notice}")


def _check_machine(as_json: bool) -> None:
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
        report = {"format": FORMAT, "ok": not failed, **facts, "backends": list(map(asdict, checks))}
        print(json.dumps(report, indent=2))
    if failed:
        raise KVFerryError(f"these backends are installed but do not work: {', '.join(failed)}")
