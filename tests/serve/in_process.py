"""A serving file's workers and front end in the test's own process, whose ranks are forked from it.

Every process of `kvferry serve` spends seconds importing torch and transformers. This does without them, so it tests
all but the command line and the supervision of workers.
"""

import asyncio
from contextlib import AsyncExitStack, ExitStack

from kvferry.deployment.load import load_deployment
from kvferry.engines.transformers.engine import Engine
from kvferry.serve import transformers_engine
from kvferry.serve.drain import Drain
from kvferry.serve.http import bind, serving
from kvferry.serve.launcher import run_service
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from kvferry.serve.validation import validate
from kvferry.serve.worker_service import WorkerService
from tests.serve.service import Service, eventually, fetch

HOST = "127.0.0.1"


def serve_in_process(path, model, scenario):
    """Call `scenario(service)` in a thread while the file is served, and return the start-up notices."""
    options = Options(load_deployment(path), ("-c", str(path)), model, "transformers", "cpu")
    notices = validate(options)
    with ExitStack() as stack:
        engines = []
        for role, servers in options.sections.items():
            for _ in range(servers.num_instances):
                engine = Engine(transformers_engine.settings(options, role, HOST))
                stack.callback(engine.kill)
                engines.append((role, engine))
        asyncio.run(_serve(options, engines, scenario))
    return notices


async def _serve(options, engines, scenario):
    await asyncio.gather(*[engine.start() for _, engine in engines])
    async with AsyncExitStack() as stack:
        workers = []
        for role, engine in engines:
            listener = bind(HOST, 0)
            await stack.enter_async_context(
                serving(WorkerService(engine, options.step_timeout_s).routes, listener, None)
            )
            workers.append(Planned(role, f"{HOST}:{listener.getsockname()[1]}"))
        listener = bind(HOST, 0)
        listener.listen()  # so that the first probe waits for the front end
        service = Service(None, f"http://{HOST}:{listener.getsockname()[1]}", None)
        front_end = asyncio.create_task(run_service(options, workers, listener, 256, Drain(0)))
        try:
            await asyncio.to_thread(eventually, lambda: fetch(f"{service.url}/health")[0] == 200)
            await asyncio.to_thread(scenario, service)
        finally:
            front_end.cancel()
            await asyncio.wait([front_end])
