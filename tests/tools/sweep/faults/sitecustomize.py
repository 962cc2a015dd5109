"""Breaks a sweep's rank from outside. An environment set puts this folder on PYTHONPATH.

FAULT is `KIND ROLE RANK TOKENS [SEED]`, or several of those joined by commas. Each rank leaves its process id and
environment in the folder WITNESS.
"""

import json
import os
import signal
import sys
from pathlib import Path


def strike(kinds, request):
    return next(
        (
            kind
            for kind, role, rank, tokens, *seed in map(str.split, filter(None, os.environ.get("FAULT", "").split(",")))
            if kind in kinds and (role, rank) == (ROLE, RANK) and int(tokens) == request.tokens
            if seed in ([], [str(request.seed)])
        ),
        None,
    )


def install():
    import numpy as np

    from kvferry.tools.synthetic.pool import Pool

    blocks, verify = Pool.blocks, Pool.verify

    def faulty_blocks(pool, request):
        table = blocks(pool, request)
        match strike(("freeze", "crash", "short", "flip"), request):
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
        if strike(("raise",), request):
            raise OSError("the bus is on fire")
        if strike(("flip",), request):
            pool.storage[np.flatnonzero(pool.storage != pool.before)[-1]] ^= 1
        return verify(pool, request)

    Pool.blocks, Pool.verify = faulty_blocks, faulty_verify


if "kvferry.tools.sweep.rank" in sys.orig_argv:
    ROLE, RANK = [
        *sys.orig_argv[sys.orig_argv.index("kvferry.tools.sweep.rank") + 2 :],
        os.environ.get("SLURM_PROCID"),
    ][:2]
    Path(os.environ["WITNESS"], f"{os.getpid()}.json").write_text(json.dumps({**os.environ, "ROLE": ROLE}))
    if os.environ.get("FAULT"):
        install()
