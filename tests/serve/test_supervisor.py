"""A launched worker whose command cannot be run."""

import asyncio
from types import SimpleNamespace

import pytest

from kvferry.errors import KVFerryError
from kvferry.serve import supervisor
from kvferry.serve.planned import Planned
from tests.serve.stand_ins import until


def supervise(command, started):
    worker = SimpleNamespace(pid=None, hung=asyncio.Event())
    return worker, supervisor.supervise(Planned("context", "127.0.0.1:1", command), worker, started)


def test_it_ends_a_service_that_is_starting(tmp_path):
    with pytest.raises(KVFerryError, match="could not be run"):
        asyncio.run(supervise([str(tmp_path / "engine")], asyncio.Event())[1])


def test_it_is_tried_again_in_one_that_runs(tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setattr(supervisor, "_MIN_BACKOFF_S", 0.01)

    async def main():
        started = asyncio.Event()
        started.set()
        worker, job = supervise([str(tmp_path / "engine"), "600"], started)
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            task = tasks.create_task(job)
            await until(lambda: "No such file" in caplog.text)
            (tmp_path / "engine").symlink_to("/bin/sleep")
            await until(lambda: worker.pid)
            task.cancel()

    asyncio.run(main())
