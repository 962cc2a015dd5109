"""Breaks a sweep's rank from outside. An environment set puts this folder on PYTHONPATH.

FAULT is `KIND ROLE RANK TOKENS [SEED]`, or several of those joined by commas. Each rank leaves its process id and
environment in the folder WITNESS.
"""

import json
import os
import signal
import sys
from pathlib import Path


def due(request):
    """The kind of fault that this rank suffers in this request, if any."""
    for fault in filter(None, os.environ["FAULT"].split(",")):
        kind, role, rank, tokens, *seed = fault.split()
        if (role, rank, int(tokens)) == (ROLE, RANK, request.tokens) and seed in ([], [str(request.seed)]):
            return kind
    return None


def install():
    import numpy as np

    from kvferry.tools.synthetic.pool import Pool

    blocks, verify = Pool.blocks, Pool.verify

    def faulty_blocks(pool, request):
        table = blocks(pool, request)
        match due(request):
            case "freeze":
                Path(os.environ["WITNESS"], "frozen").touch()
                os.kill(os.getpid(), signal.SIGSTOP)
            case "crash":
                print("the adapter fell out", file=sys.stderr)
                os._exit(7)
            case "short":
                return {group: [-1, *slots[1:]] for group, slots in table.items()}
            case "flip":
                pool.before = pool.storage.copy()
        return table

    def faulty_verify(pool, request):
        if due(request) == "raise":
            raise OSError("the bus is on fire")
        if due(request) == "flip":
            pool.storage[np.flatnonzero(pool.storage != pool.before)[-1]] ^= 1
        return verify(pool, request)

    Pool.blocks, Pool.verify = faulty_blocks, faulty_verify


MODULE = "kvferry.tools.sweep.launch.rank"
if MODULE in sys.orig_argv:
    ROLE, *rank = sys.orig_argv[sys.orig_argv.index(MODULE) + 1 :]
    RANK = rank[0] if rank else os.environ["SLURM_PROCID"]
    Path(os.environ["WITNESS"], f"{os.getpid()}.json").write_text(json.dumps({**os.environ, "ROLE": ROLE}))
    if os.environ.get("FAULT"):
        install()
