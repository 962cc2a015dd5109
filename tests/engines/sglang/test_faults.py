"""Careless clients, aborts, updates and a killed prefill, on real servers. Prefill has two pipeline stages."""

import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.engines.sglang.models import TOLERANCE, difference, tiny_model
from tests.engines.sglang.servers import (
    MARKS,
    Router,
    Server,
    generation,
    hand_over,
    loopback_only,
    started,
    wait_until_up,
)
from tests.engines.vllm.deployments import TIMEOUT_S, random_prompt
from tests.engines.vllm.servers import free_port, wait_for

pytestmark = MARKS

FLAGS = "--skip-tokenizer-init"
PROMPT = random_prompt("faults", 100)


class Pair:
    """With so long a timeout, a request that nobody ends shows as a leak."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.model = stack, folder, tiny_model(folder, "llama")
        self.prefill = self.start_prefill("prefill")
        flags = f"{FLAGS} --page-size=16 --disaggregation-decode-enable-radix-cache"
        settings = {"timeout_s": TIMEOUT_S, "allowed_sources": ["127.0.0.1"]}
        self.decode = started(stack, Server(folder / "decode.log", self.model, "decode", flags, **settings))
        wait_until_up(self.prefill, self.decode)
        self.expected = self.answer(PROMPT)

    def start_prefill(self, name, like=None):
        flags = f"{FLAGS} --pp-size=2 --chunked-prefill-size=64"
        server = Server(self.folder / f"{name}.log", self.model, "prefill", flags, like=like, timeout_s=TIMEOUT_S)
        return started(self.stack, server)

    def run(self, prompt, **fields):
        return hand_over(self.prefill, self.decode, generation(prompt, **self.prefill.room() | fields))

    def answer(self, prompt, **fields):
        _, (status, text) = self.run(prompt, **fields)
        assert status == 200, text
        return json.loads(text)

    def check_is_whole(self):
        self.prefill.wait_for_every_page()
        self.decode.wait_for_every_page()
        assert difference(self.answer(PROMPT), self.expected) < TOLERANCE


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with loopback_only(), ExitStack() as stack:
        yield Pair(stack, tmp_path_factory.mktemp("faults"))


@pytest.fixture
def pair(servers):
    """After each test, no page is held and the servers still answer rightly."""
    yield servers
    servers.check_is_whole()


def has_failed(answer):
    status, text = answer
    return status != 200 or json.loads(text)["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("prompt", [PROMPT, random_prompt("other", 100), PROMPT[:50]], ids=["same", "other", "shorter"])
def test_a_room_serves_once(pair, prompt):
    room = pair.prefill.room()
    pair.answer(PROMPT, **room)
    assert [status for status, _ in pair.run(prompt, **room)] == [500, 500]


def test_a_second_request_in_a_room_that_is_in_use_fails_alone(pair):
    room = pair.prefill.room()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pair.decode.generate, PROMPT, **room)
        wait_for(lambda: pair.decode.load("num_used_tokens"), 30, "the first request to get pages")
        assert has_failed(pair.decode.call("/generate", generation(random_prompt("second", 100), **room)))
        pair.prefill.generate(PROMPT, **room)
        assert difference(first.result(), pair.expected) < TOLERANCE


@pytest.mark.parametrize("other", [random_prompt("other", 100), PROMPT[:99]], ids=["as long", "shorter"])
def test_two_prompts_in_one_room_fail(pair, other):
    room = pair.prefill.room()
    answers = hand_over(pair.prefill, pair.decode, generation(PROMPT, **room), generation(other, **room))
    assert [status for status, _ in answers] == [500, 500]


@pytest.mark.parametrize("room", [0, -1, 1 << 63, (1 << 64) - 1, 1 << 70, None])
def test_a_room_out_of_range_fails(pair, room):
    assert all(map(has_failed, pair.run(PROMPT, bootstrap_room=room)))


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_host": None},
        {"bootstrap_host": ""},
        {"bootstrap_host": "two words\n"},
        {"bootstrap_host": "é" * 300},
        {"bootstrap_host": "nowhere.invalid"},
        {"bootstrap_port": 0},
        {"bootstrap_port": -1},
        {"bootstrap_port": 70000},
        {"bootstrap_port": 1},
        {"disagg_prefill_dp_rank": -1},
    ],
    ids=lambda fields: repr(fields)[:40],
)
def test_a_bad_address_fails(pair, fields):
    assert has_failed(pair.decode.call("/generate", generation(PROMPT, **pair.prefill.room() | fields)))


def test_an_adapter_that_is_not_loaded_fails(pair):
    assert all(map(has_failed, pair.run(PROMPT, lora_id="x")))


def test_a_stranger_hears_only_the_opening_of_the_handshake(pair):
    with socket.create_server(("127.0.0.1", free_port())) as listener, ThreadPoolExecutor() as pool:
        room = pair.prefill.room() | {"bootstrap_port": listener.getsockname()[1]}
        answer = pool.submit(pair.decode.call, "/generate", generation(PROMPT, **room))
        with listener.accept()[0] as connection:
            heard = connection.makefile("rb").read()
        assert has_failed(answer.result())
    assert 0 < len(heard) <= 64
    assert str(room["bootstrap_room"]).encode() not in heard


def test_an_address_that_is_not_allowed_is_not_dialled(pair):
    with socket.create_server(("127.0.0.2", free_port())) as listener:
        room = pair.prefill.room() | {"bootstrap_host": "127.0.0.2", "bootstrap_port": listener.getsockname()[1]}
        status, text = pair.decode.call("/generate", generation(PROMPT, **room))
        assert (status, "allowed_sources" in text) == (500, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_reaches_a_peer_that_comes_later(pair, side):
    early, late = (pair.prefill, pair.decode) if side == "prefill" else (pair.decode, pair.prefill)
    body = generation(PROMPT, rid=f"early-{side}", **pair.prefill.room())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(early.call, "/generate", body)
        wait_for(lambda: early.load("num_waiting_reqs"), 30, "the request to arrive")
        early.call("/abort_request", {"rid": body["rid"]})
        assert has_failed(answer.result())
    assert has_failed(late.call("/generate", body))


def test_half_of_100_requests_are_aborted(pair):
    prompts = [random_prompt(number, 40 + 30 * number) for number in range(10)]
    expected = [pair.answer(prompt) for prompt in prompts]
    pair.check_is_whole()
    sides = pair.prefill, pair.decode
    before = [side.load("total_received_reqs") for side in sides]

    def have_arrived():  # an earlier abort would end a request in SGLang's front process, where no backend sees it
        return [side.load("total_received_reqs") - 100 for side in sides] == before

    with ThreadPoolExecutor(100) as pool:
        runs = [pool.submit(pair.run, prompts[number // 10], rid=f"request-{number:03}") for number in range(100)]
        wait_for(have_arrived, 120, "the requests to arrive")
        for number in range(1, 100, 2):  # about as fast as they are served, so that they are in every state
            sides[number // 2 % 2].call("/abort_request", {"rid": f"request-{number:03}"})
            time.sleep(random.Random(number).uniform(0, 0.05))
        answers = [run.result()[1] for run in runs]
    for number in range(0, 100, 2):
        assert difference(json.loads(answers[number][1]), expected[number // 10]) < TOLERANCE
    assert sum(map(has_failed, answers[1::2])) >= 10  # the others had ended before their abort


def test_clients_of_the_router_go_away(pair):
    with ExitStack() as stack:
        router = started(stack, Router(pair.folder / "router.log", pair.prefill, pair.decode))
        wait_until_up(router)
        for number in range(20):
            body = generation(random_prompt(number, 600), max_tokens=1500, stream=number % 2 == 0)
            with closing(router.begin("/generate", body)):
                time.sleep(0.02 * number)
        pair.prefill.wait_for_every_page(120)
        pair.decode.wait_for_every_page(120)


def update(server, model):
    status, text = server.call("/update_weights_from_disk", {"model_path": str(model)})
    assert status == 200, text


def test_other_weights_on_one_side_are_refused(pair, tmp_path):
    other = tiny_model(tmp_path, "llama", seed=1)
    update(pair.decode, other)
    _, (status, text) = pair.run(PROMPT)
    assert (status, "the weights' fingerprint" in text) == (500, True)
    pair.prefill.wait_for_every_page()
    update(pair.prefill, other)
    assert not difference(pair.answer(PROMPT), pair.expected) < TOLERANCE
    for server in (pair.prefill, pair.decode):
        server.wait_for_every_page()
        update(server, pair.model)


def test_prefill_recomputes_a_request_that_decode_has_retracted(pair):
    expected = pair.answer(PROMPT, max_tokens=400)
    body = generation(PROMPT, max_tokens=400, **pair.prefill.room())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(pair.decode.call, "/generate", body)
        pair.prefill.call("/generate", body)
        wait_for(lambda: pair.decode.load("num_used_tokens") > len(PROMPT) + 32, 30, "decode to begin")
        pair.decode.call("/pause_generation", {"mode": "retract"})
        pair.decode.call("/continue_generation", {})
        answer = json.loads(answer.result()[1])
    assert answer["meta_info"]["num_retractions"] == 1
    assert difference(answer, expected) < TOLERANCE


def test_prefill_is_killed_and_starts_again_on_its_ports(pair):
    pair.prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        bodies = [generation(random_prompt(number, 200), **pair.prefill.room()) for number in range(4)]
        answers = [pool.submit(pair.decode.call, "/generate", body) for body in bodies]
        wait_for(lambda: pair.decode.load("num_used_tokens") >= 800, 30, "decode to set pages aside")
        pair.prefill.kill()
        assert all(has_failed(answer.result(timeout=30)) for answer in answers)
    pair.decode.wait_for_every_page()
    assert has_failed(pair.decode.call("/generate", generation(PROMPT, **pair.prefill.room())))
    pair.prefill = pair.start_prefill("again", like=pair.prefill)
    wait_until_up(pair.prefill)
