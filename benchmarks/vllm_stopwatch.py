"""Times a connector inside a vLLM engine of one process. It is loaded by `--worker-extension-cls`."""

import functools
import inspect
import time

from kvferry import Status, Transceiver

_poll = Transceiver.poll
_waits_s = []
_steps_s = []


def _poll_and_note_waits(self):
    ended = _poll(self)
    for transfer in ended:
        if transfer.kind == "receive" and transfer.status is Status.DONE:
            _waits_s.append(transfer.stats.queue_s)
    return ended


Transceiver.poll = _poll_and_note_waits


class _HookTimer:
    """Adds up the time in a connector's hooks, the scheduler's and the worker's. A step begins with its metadata."""

    def __init__(self):
        self._inside = False

    def wrap(self, hook):
        @functools.wraps(hook)
        def timed(*args, **kwargs):
            if self._inside:
                return hook(*args, **kwargs)
            if hook.__name__ == "build_connector_meta" or not _steps_s:
                _steps_s.append(0.0)
            self._inside = True
            began = time.perf_counter()
            try:
                return hook(*args, **kwargs)
            finally:
                seconds = time.perf_counter() - began
                _steps_s[-1] += seconds
                self._inside = False

        return timed


class Stopwatch:
    """Its methods are called through /collective_rpc."""

    def take_waits(self):
        """For each load since the last call, the seconds in which kvferry neither planned nor copied."""
        waits_s = _waits_s.copy()
        _waits_s.clear()
        return waits_s

    def time_hooks(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        connector, timer = type(get_kv_transfer_group()), _HookTimer()
        for name in dir(connector):
            hook = inspect.getattr_static(connector, name)
            if inspect.isfunction(hook) and not name.startswith("_"):
                setattr(connector, name, timer.wrap(hook))

    def take_steps(self):
        """For each step since the last call, the seconds in the hooks."""
        steps_s = _steps_s.copy()
        _steps_s.clear()
        return steps_s
