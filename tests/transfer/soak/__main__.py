"""Real processes under cancels, kills, freezes, signals and GIL holds: python -m tests.transfer.soak"""

import argparse
import os
import secrets
import time

from tests.transfer.soak.supervisor import Supervisor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--transfers", type=int, default=10_000, help="requests, each with one or two sends and a receive")
parser.add_argument("--fault-every", type=int, default=2000, help="requests between two kills or freezes")
parser.add_argument("--seed", type=int, default=0)
options, began = parser.parse_args(), time.monotonic()
os.environ["KVFERRY_KEY"] = secrets.token_hex(32)
supervisor = Supervisor(options.seed)
before, after = supervisor.run(options.transfers, options.fault_every)
print(f"{options.transfers} requests in {time.monotonic() - began:.0f} s: no wrong byte, no late write, no hang")
print("faults:", dict(supervisor.faults))
for (kind, outcome), count in sorted(supervisor.outcomes.items()):
    print(f"{count:9,} {kind} {outcome}")
for name in before:
    print(f"{name}: {before[name][0]}, {before[name][1]:.1f} MB -> {after[name][0]}, {after[name][1]:.1f} MB")
