"""The middleware around stand-ins for vLLM's app and engine client."""

import asyncio
import json
import logging
from types import SimpleNamespace

import msgspec
import pytest

from kvferry.engines import vllm as adapter
from kvferry.engines.kv_path import ROUTE
from tests.engines.vllm.servers import ferry, several


def address(port):
    return f"kvferry://127.0.0.1:{port}/0123456789abcdef-0123456789abcdef"


class EngineClient:
    def __init__(self, connector):
        self.vllm_config = SimpleNamespace(kv_transfer_config=connector and SimpleNamespace(**connector))
        self.vllm_config.structured_outputs_config = SimpleNamespace(reasoning_parser="")
        self.engine_core, self.core_engines = self, [0, 1]
        self.calls, self.timeouts, self.port = [], [], 7000
        self.between_steps = [asyncio.Event(), asyncio.Event()]
        for event in self.between_steps:
            event.set()

    async def _call_utility_async(self, method, engine):
        self.calls.append(method)
        await self.between_steps[engine].wait()
        return [address(self.port + engine)] if method == "kvferry_addresses" else False

    def shutdown(self, timeout=None):
        self.timeouts.append(timeout)

    async def generate(self, params):
        yield SimpleNamespace(kv_transfer_params=None)
        yield SimpleNamespace(kv_transfer_params=params)


class Server:
    def __init__(self, connector=None, api_key=None):
        self.engine = EngineClient(connector)
        args = SimpleNamespace(api_key=api_key, tool_call_parser=None)
        self.state = SimpleNamespace(engine_client=self.engine, args=args)
        self.may_answer = asyncio.Event()
        self.middleware = adapter.KVPathMiddleware(self._app)

    async def _app(self, scope, receive, send):
        if scope["type"] == "http":
            if scope["method"] == "POST":
                await self.may_answer.wait()
            await send({"status": 200})
            await send({"body": b"{}"})

    async def start(self):
        await self.middleware({"type": "lifespan", "app": self}, None, None)
        await settle()
        return self

    async def call(self, path=ROUTE, method="POST", key=""):
        scope = {"type": "http", "app": self, "method": method, "path": path}
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"body": b"{}"})
        await self.middleware(
            scope | {"headers": [(b"authorization", f"Bearer {key}".encode())]}, received.get, sent.put
        )
        return sent.get_nowait()["status"], json.loads(sent.get_nowait()["body"])


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def restored_loggers(monkeypatch):
    library = logging.getLogger("kvferry")
    monkeypatch.setattr(library, "parent", library.parent)
    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "filters", [])
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("connector", "is_ours"),
    [
        (ferry(key="k"), True),
        (ferry(key="k") | {"kv_connector": "NixlConnector"}, True),
        (several({"kv_connector": "OffloadingConnector"}, ferry(key="k")), True),
        ({"kv_connector": "NixlConnector", "kv_connector_extra_config": {"other": 1}}, False),
        (None, False),
    ],
)
def test_the_first_answer_has_every_engines_addresses(connector, is_ours):
    async def main():
        server = await Server(connector).start()
        assert (await server.call())[1]["addresses"] == (["127.0.0.1:7000", "127.0.0.1:7001"] if is_ours else [])
        assert (await server.call())[1]["sources"] == ([address(7000), address(7001)] if is_ours else [])
        assert set(server.engine.calls) == {"kvferry_addresses" if is_ours else "is_scheduler_paused"}
        assert server.middleware.config({}).key == ("k" if is_ours else None)

    asyncio.run(main())


def test_ports_that_have_changed_in_a_sleep_show_in_the_second_answer():
    async def main():
        server = await Server(ferry()).start()
        server.engine.port = 8000
        await server.call()
        await settle()
        assert (await server.call())[1]["addresses"] == ["127.0.0.1:8000", "127.0.0.1:8001"]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("tools", "reasoning", "is_plain"), [(None, "", True), ("hermes", "", False), (None, "qwen3", False)]
)
def test_a_chat_is_plain_only_without_parsers(tools, reasoning, is_plain):
    async def scenario():
        server = await Server().start()
        server.state.args.tool_call_parser = tools
        server.engine.vllm_config.structured_outputs_config.reasoning_parser = reasoning
        assert (await server.call())[1]["plain_chat"] is is_plain

    asyncio.run(scenario())


def test_any_engine_that_stays_in_a_step_shows():
    async def main():
        server = await Server(ferry()).start()
        server.engine.between_steps[1].clear()
        await server.call()
        await asyncio.sleep(0.02)
        assert (await server.call())[1]["stalled_s"] >= 0.015

    asyncio.run(main())


@pytest.mark.parametrize(("flag", "accepted"), [(["a", "b"], ["a", "b"]), (None, ["variable"])])
def test_the_api_keys_are_the_flags_or_else_the_variables(flag, accepted, monkeypatch):
    async def main():
        server = await Server(api_key=flag).start()
        return [key for key in ("", "a", "b", "variable") if (await server.call(key=key))[0] == 200]

    monkeypatch.setenv("VLLM_API_KEY", "variable")
    assert asyncio.run(main()) == accepted


@pytest.mark.parametrize("ends", [True, False])
def test_the_engine_is_stopped_once_the_requests_have_ended_or_the_time_is_up(ends, caplog):
    async def main():
        server = await Server(ferry()).start()
        taken = asyncio.create_task(server.call("/v1/completions"))
        await settle()
        stopping = asyncio.create_task(asyncio.to_thread(server.engine.shutdown, timeout=60 if ends else 0.05))
        while (await server.call("/health", "GET"))[0] == 200:
            await asyncio.sleep(0.001)
        status, body = await server.call("/v1/completions")
        assert (status, body["error"]["code"]) == (503, "draining")
        assert (await server.call("/metrics", "GET"))[0] == 200
        if ends:
            assert not server.engine.timeouts
            server.may_answer.set()
            assert (await taken)[0] == 200
        await stopping
        [left_s] = server.engine.timeouts
        assert 0 < left_s < 60 if ends else left_s == 0
        assert ("1 request(s) are cut off" in caplog.text) != ends

        server.engine.calls.clear()
        assert (await server.call())[0] == 200
        await settle()
        assert not server.engine.calls

    asyncio.run(main())


@pytest.mark.parametrize("path", ["/health", "/ping", "/root-path/health"])
def test_every_way_to_ask_for_health_tells_of_the_drain(path):
    async def main():
        server = await Server().start()
        assert (await server.call(path, "GET"))[0] == 200
        await asyncio.to_thread(server.engine.shutdown, timeout=60)
        assert (await server.call(path, "GET"))[0] == 503

    asyncio.run(main())


def test_only_the_routes_good_answers_stay_out_of_the_access_log(caplog):
    Server()
    for path, status in ((ROUTE, 200), (f"/root-path{ROUTE}", 200), (ROUTE, 401), ("/v1/completions", 200)):
        logging.getLogger("uvicorn.access").warning("%s %s %s %s %d", "client", "POST", path, "1.1", status)
    assert [record.args[2::2] for record in caplog.records] == [(ROUTE, 401), ("/v1/completions", 200)]


@pytest.mark.parametrize("params", [{"kvferry_turn": "ticket"}, None])
def test_a_streamed_answer_ends_with_its_turns_params(params):
    async def main():
        server, sent = Server(ferry(bidirectional_kv_xfer=True)), asyncio.Queue()

        async def app(scope, receive, send):
            if scope["type"] == "http":
                reasons = [None, "stop"]
                async for _ in server.engine.generate(params):
                    choice = {"text": '"finish_reason":"', "finish_reason": reasons.pop(0)}
                    await send({"body": b"data: " + msgspec.json.encode({"choices": [choice]}) + b"\n\n"})

        server.middleware = adapter.KVPathMiddleware(app)
        await server.start()
        await server.middleware({"type": "http", "method": "POST", "path": "/v1/completions"}, None, sent.put)
        chunks = [json.loads(sent.get_nowait()["body"].removeprefix(b"data: ")) for _ in range(2)]
        assert [chunk.get("kv_transfer_params") for chunk in chunks] == [None, params]

    asyncio.run(main())
