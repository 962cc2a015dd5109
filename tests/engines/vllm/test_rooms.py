"""The connector opposite a Transceiver that behaves as another engine's does."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import kvferry as kf
from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.engines.vllm.identity import Origin
from kvferry.keys import Keys
from kvferry.transfer.control import address
from tests.engines.vllm.engine import PREFILL, image

PROMPT = list(range(100, 110))
BLOCKS = {"full.0": [1, 2, 3]}


class Logprobs:
    """Of a batch of two requests, for the second of which three tokens are listed after the sampled one."""

    def slice_request(self, index, num_positions):
        ids = np.array([[0, 0, 0, 0], [7, 8, 7, 9]])[index : index + num_positions]
        values = np.array([[0, 0, 0, 0], [-2.0, -1.0, -2.0, -3.0]])[index : index + num_positions]
        return SimpleNamespace(logprob_token_ids=ids, logprobs=values)


def sample(prefill, logprobs=None, **fields):
    """The kv_transfer_params of a request that samples token 7."""

    def update_from_output(model_runner_output):
        return prefill.finish(request, "FINISHED_LENGTH_CAPPED")[1]

    request = prefill.add("p", PROMPT, dict(PREFILL), sampling_params=SimpleNamespace(logprobs=logprobs), **fields)
    prefill.compute(request, request.num_prompt_tokens)
    request.all_token_ids.append(7)
    params = update_from_output(SimpleNamespace(logprobs=Logprobs(), req_ids=["o", "p"]))
    prefill.step()
    return params


def receive(other, params, prompt):
    source = f"{params['bootstrap_host']}:{params['bootstrap_port']}"
    id, tag = rooms.transfer_id(params["bootstrap_room"]), rooms.prompt_tag(prompt)
    return other.worker.transceiver.receive(id, source=source, blocks=BLOCKS, tokens=len(prompt), tag=tag)


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [(None, rooms.SampledToken(7)), (0, rooms.SampledToken(7, -2)), (2, rooms.SampledToken(7, -2, [(8, -1), (7, -2)]))],
)
def test_an_offer_is_found_by_its_room_and_has_the_first_token(start, logprobs, expected):
    prefill, other = start(), start()
    transfer = receive(other, sample(prefill, logprobs), PROMPT)
    assert transfer.wait() is kf.Status.DONE
    assert (other.pool[1:4].flatten()[: len(PROMPT)] - 1).tolist() == PROMPT
    assert msgspec.convert(transfer.aux[rooms.FIRST_TOKEN], rooms.SampledToken) == expected


def test_a_room_gives_nothing_to_another_prompt(start):
    prefill, other = start(), start()
    assert receive(other, sample(prefill), PROMPT[::-1]).wait() is kf.Status.FAILED
    assert not other.pool.any()


@pytest.mark.parametrize(
    ("kinds", "fields"), [(("window",), {}), (("full", "state"), {}), (("full",), {"mm_features": [image(2)]})]
)
def test_an_offer_that_only_vllm_can_use_names_no_room(start, kinds, fields):
    params = sample(start(kinds), **fields)
    assert params["do_remote_prefill"]
    assert rooms.ROOM_FIELD not in params


@pytest.mark.parametrize(("prompt", "status"), [(PROMPT, kf.Status.DONE), (PROMPT[::-1], kf.Status.FAILED)])
def test_a_ticket_for_a_host_and_port_is_loaded_or_declined(start, prompt, status):
    other, decode = start(), start()
    transceiver, tag = other.worker.transceiver, rooms.prompt_tag(PROMPT)
    other.pool[1:4].flat[: len(PROMPT)] = np.array(PROMPT) + 1
    send = transceiver.send("5", blocks=BLOCKS, tokens=len(PROMPT), tag=tag, aux=other.worker.identity.stamp(Origin()))
    source = f"127.0.0.1:{address.parse(transceiver.address).port}"
    request = decode.add("d", prompt, TicketIssuer(Keys("key"), 60).issue("5", source, len(PROMPT), tag))
    decode.admit(request)
    decode.step()
    assert send.wait() is status
    if status is kf.Status.DONE:
        assert decode.run_until("d") == "done"
        assert decode.cached(request, "full", range(len(PROMPT))) == PROMPT
    else:
        assert isinstance(send.error, kf.PeerCancelledError)
        assert decode.recomputes() == ["other_prompt"]
