"""`tcp` against one plain socket, between two network namespaces with a long round trip and a shaped rate.

    sudo python -m benchmarks.tcp [full] [buffer] [capped] [small] [--congestion-control bbr] [--repeats 5]

Each line is a run of `kvferry bench --connect --row bandwidth` with default settings, which times transfers and the
plain socket in turn and verifies every byte. The socket's time has one round trip, for its go-ahead. A transfer's has
three: Ask and Offer, Gather and the chunks, Commit and Held. Each lies idle while the other runs, so where that takes
over 0.2 s, both begin in slow start. It exits with 1 if a share is below its bound.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.long_link import Link, joined_by

BENCH = [sys.executable, "-m", "kvferry", "bench"]
PORT = 7000
MIB = 1 << 20


@dataclass(frozen=True)
class Scenario:
    """`at_least` is in percent of the plain socket's rate."""

    link: Link
    size_mb: int
    at_least: float | None


SCENARIOS = {
    "full": [Scenario(Link(10, 1), 256, 90), Scenario(Link(10, 2), 256, 90)],
    "buffer": [Scenario(Link(10, 10), 256, 150)],
    "capped": [Scenario(Link(10, 4, flow_gbps=0.5), 256, 300)],
    "small": [Scenario(Link(10, 1), 16, None), Scenario(Link(10, 1), 2, None)],
}
"""One socket fills the link; its send buffer or a cap on each flow holds it back; round trips outweigh the bytes."""


def measure(link: Link, size_mb: int, options: list[str]) -> tuple[dict[str, Any], int]:
    """The first figure that `kvferry bench` reports, and the number of sockets that carried kvferry's chunks."""
    environment = os.environ | {"KVFERRY_KEY": secrets.token_hex()}
    with joined_by(link) as (sending, receiving, line):
        address = f"{sending.address}:{PORT}"
        with sending.start([*BENCH, "--listen", address], env=environment, stdout=subprocess.PIPE) as listener:
            try:
                listener.stdout.readline()  # it listens
                row = ["--connect", address, "--row", "bandwidth", "--size-mb", str(size_mb), "--json", *options]
                bench = receiving.start([*BENCH, *row], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
                report, progress = bench.communicate()
            finally:
                listener.terminate()
    if bench.returncode:
        sys.exit(progress)
    bulk_flows = [flow for flow, nbytes in line.carried.items() if flow[0] == sending.device and nbytes > MIB]
    return json.loads(report)["results"][0], len(bulk_flows) - 1  # one is the plain socket


def run(scenario: Scenario, options: list[str]) -> bool:
    """Prints the scenario's line, and returns whether it meets its bound."""
    link = scenario.link
    figure, num_sockets = measure(link, scenario.size_mb, options)
    share, detail = figure["value"], figure["detail"]
    met = scenario.at_least is None or share >= scenario.at_least
    cap = f", {link.flow_gbps:g} a flow" if link.flow_gbps else ""
    name = f"{link.round_trip_ms:g} ms, {link.gbps:g} Gb/s{cap}"
    socket_ms = detail["ms"] * share / 100
    verdict = "" if met else f"  below {scenario.at_least:g}%"
    print(
        f"{name:<28}{detail['mib']:>5.0f}{socket_ms:>11.1f}{detail['ms']:>9.1f}{8 * detail['gb_s']:>10.2f}"
        f"{num_sockets:>9}{share:>7.0f}%{verdict}",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--congestion-control", default="cubic", help="of every connection")
    parser.add_argument("--repeats", default="5", help="timed rounds")
    parser.add_argument("--case", default="same", help="as for kvferry bench")
    parser.add_argument("--device", default="cpu", help="as for kvferry bench")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(SCENARIOS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(SCENARIOS)}")
    options = ["--repeats", arguments.repeats, "--case", arguments.case, "--device", arguments.device]
    print(f"{'link':<28}{'MiB':>5}{'socket ms':>11}{'tcp ms':>9}{'tcp Gb/s':>10}{'sockets':>9}{'share':>8}")
    verdicts = []
    for part in arguments.parts or SCENARIOS:
        for scenario in SCENARIOS[part]:
            link = replace(scenario.link, congestion_control=arguments.congestion_control)
            verdicts.append(run(replace(scenario, link=link), options))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
