"""Drive the two state machines through seeded schedules: python -m tests.transfer.simulate --schedules 1000000"""

import argparse
import gc
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.transfer.simulator.schedule import Schedule

_BATCH = 5000


def simulate(seeds, **machines):
    """Counts of what happened. An exception names the seed that repeats it."""
    counts = Counter()
    for seed in seeds:
        try:
            Schedule(seed, counts, **machines).run()
        except Exception as error:
            error.add_note(f"repeat it with: python -m tests.transfer.simulate --first {seed} --schedules 1")
            raise
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options, began = parser.parse_args(), time.monotonic()
    seeds = range(options.first, options.first + options.schedules)
    gc.freeze()
    with ProcessPoolExecutor(options.jobs) as pool:
        counts = sum(pool.map(simulate, (seeds[n : n + _BATCH] for n in range(0, len(seeds), _BATCH))), Counter())
    print(f"{len(seeds)} schedules kept every promise, in {time.monotonic() - began:.0f} s")
    for name, count in sorted(counts.items()):
        print(f"{count:12,} {name}")


if __name__ == "__main__":
    main()
