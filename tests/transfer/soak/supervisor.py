"""Feeds requests to five processes, and meanwhile kills, freezes and interrupts them, and has them hold the GIL.

"tp0" and "tp1" are one prefill instance, with a mapped and a staged pool; "solo" is another. "near" decodes by shared
memory and "far" by tcp. "tp0" and "near" are never killed, so that a leak has the whole run in which to show.
"""

import itertools
import random
import re
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import kvferry as kf
from tests.transfer.process import Process
from tests.transfer.rig import no_more, port, resources, until
from tests.transfer.soak.worker import Fault, Job

_IN_FLIGHT, _LARGE, _SLOTS = 24, 24, 96
_HEARTBEAT_S, _TIMEOUT_S, _HANG_S = 1.0, 2.0, 45.0
_GROWTH_MB = 12
_NUISANCE_EVERY, _SIGNALS_A_BURST = 50, 20
_PREFILLS, _DECODES = (("tp0", "tp1"), ("solo",)), ("near", "far")
_LASTING, _MORTAL = ("tp0", "near"), ("tp1", "solo", "far")


class Supervisor:
    def __init__(self, seed, dim=64):
        self.dim = dim
        self.rng, self.numbers, self.workers = random.Random(seed), itertools.count(), {}
        self.open = {}  # id -> (its deadline, its blocks, the workers that have yet to end it)
        self.thaws, self.jobs = {}, defaultdict(list)
        self.outcomes, self.faults = Counter(), Counter()
        self.plan = itertools.cycle(
            [(fault, name) for name in _MORTAL for fault in ("kill", "long freeze")]
            + [(fault, name) for name in _LASTING for fault in ("freeze", "long freeze")]
        )

    def run(self, requests, fault_every):
        """Returns what each lasting worker held once it was warm, and at the end."""
        try:
            for name in ("tp0", "solo", "near", "far", "tp1"):
                self.start(name)
            self.feed(requests // 5, fault_every)
            before = self.at_rest()
            self.feed(requests - requests // 5, fault_every)
            after = self.at_rest(before)
        finally:
            for worker in self.workers.values():
                worker.kill()
        return before, after

    def start(self, name, **options):
        if name.startswith("tp"):
            options["topology"] = kf.Topology(tp=2)
        if name == "tp1":
            options |= {"rank": 1, "leader": self.workers["tp0"].address, "shareable": False}
        settings = {"backend": "tcp" if name == "far" else "auto", "heartbeat_s": _HEARTBEAT_S, "timeout_s": _TIMEOUT_S}
        settings["copy_threads"] = 1  # more would start only when first needed, and look like a leak
        self.workers[name] = Process("tests.transfer.soak.worker", slots=_SLOTS, dim=self.dim, **settings, **options)
        assert self.workers[name].address

    def feed(self, requests, fault_every):
        blocks = 1
        for _ in range(requests):
            while len(self.open) >= _IN_FLIGHT or sum(size for _, size, _ in self.open.values()) + blocks > _SLOTS:
                self.collect()
            number = self.submit(self.rng.choice(_PREFILLS), self.rng.choice(_DECODES), blocks, self.rng.random() < 0.1)
            blocks = _LARGE if self.rng.random() < 0.03 else self.rng.randint(1, 3)
            if number % fault_every == fault_every - 1:
                self.disturb(*next(self.plan))
            if number % _NUISANCE_EVERY == _NUISANCE_EVERY - 1:
                self.annoy()
        self.finish()

    def submit(self, prefill, decode, blocks, cancelled):
        number, names = next(self.numbers), (*prefill, decode)
        canceller, streaming = self.rng.choice(names) if cancelled else None, self.rng.random() < 0.15
        for name in names:
            source = self.workers[self.rng.choice(prefill)].address if name == decode else None
            after_s = self.rng.choice([0, 0, 0.001, 0.003]) if name == canceller else None
            self.jobs[name].append(Job(f"r{number}", blocks, source, streaming, after_s))
        self.open[f"r{number}"] = (time.monotonic() + _HANG_S, blocks, set(names))
        self.faults["cancel"] += cancelled
        return number

    def dispatch(self):
        while self.jobs:
            name, jobs = self.jobs.popitem()
            self.workers[name].pipe.send(jobs)

    def collect(self):
        self.dispatch()
        pipes = {worker.pipe: name for name, worker in self.workers.items()}
        for pipe in wait(pipes, 0.05):
            try:
                ended = pipe.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"worker {pipes[pipe]} has failed; its reason is above") from None
            for request, outcome in ended:
                if request is None:
                    self.faults[outcome] += 1
                    continue
                self.outcomes["receive" if pipes[pipe] in _DECODES else "send", outcome] += 1
                self.strike(request, pipes[pipe])
        now = time.monotonic()
        for name in [name for name, due in self.thaws.items() if due <= now]:
            del self.thaws[name]
            self.workers[name].thaw()
        for request, (deadline, _, names) in itertools.islice(self.open.items(), 1):
            assert now < deadline, f"{request} hangs on {sorted(names)}"

    def strike(self, request, name):
        names = self.open[request][2]
        names.remove(name)  # raises if it has ended there before
        if not names:
            del self.open[request]

    def finish(self):
        while self.open or self.thaws:
            self.collect()

    def disturb(self, fault, name):
        self.faults[fault] += 1
        self.dispatch()
        time.sleep(self.rng.random() * 0.003)
        worker = self.workers[name]
        if fault == "kill":
            worker.kill()
            self.thaws.pop(name, None)
            for request in [request for request, (*_, names) in self.open.items() if name in names]:
                self.strike(request, name)
            self.start(name, port=port(worker.address))
        elif name not in self.thaws:
            worker.freeze()
            self.thaws[name] = time.monotonic() + (0.2 if fault == "freeze" else self.rng.uniform(1.2, 2.5))

    def annoy(self):
        """A long hold of the GIL outlasts the heartbeat."""
        name, draw = self.rng.choice(list(self.workers)), self.rng.random()
        if draw < 0.5:
            self.jobs[name].append(Fault("signals", _SIGNALS_A_BURST))
            return
        fault, hold_s = ("long GIL hold", 1.5 * _HEARTBEAT_S) if draw > 0.98 else ("GIL hold", 0.02)
        self.faults[fault] += 1
        self.jobs[name].append(Fault("gil", hold_s))

    def at_rest(self, before=None):
        """Every pair must still work. That also gives each worker the same links each time."""
        for prefill, decode in itertools.product(_PREFILLS, _DECODES):
            until(lambda prefill=prefill, decode=decode: self.works(prefill, decode))
        held = {}
        for name in _LASTING:
            pid = self.workers[name].pid
            until(lambda pid=pid: _steady(pid))
            if before:
                until(lambda pid=pid, name=name: no_more(resources(pid), before[name][0]))
            private_kb = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
            held[name] = resources(pid), int(private_kb) / 1024
            assert not before or held[name][1] - before[name][1] < _GROWTH_MB, f"{name} grows: {before} to {held}"
        return held

    def works(self, prefill, decode):
        count = self.outcomes["receive", "DONE"]
        for _ in range(4):
            self.submit(prefill, decode, _LARGE, cancelled=False)
        self.finish()
        return self.outcomes["receive", "DONE"] == count + 4


def _steady(pid):
    first = resources(pid)
    time.sleep(0.05)
    return resources(pid) == first
