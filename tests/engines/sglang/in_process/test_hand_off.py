"""Senders and receivers, called as SGLang's scheduler calls them, with its metadata rows and a pool of one tensor."""

import threading
import time
from array import array
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import kvferry as kf
from kvferry.engines.identity import Identity
from kvferry.engines.rooms import FIRST_TOKEN, SampledToken, prompt_tag
from tests.engines.vllm.servers import wait_for

pytestmark = pytest.mark.sglang

FAILED, BOOTSTRAPPING, WAITING, TRANSFERRING, SUCCESS = range(5)
PROMPT = array("q", range(8))
PAGES = np.arange(1, 9, dtype=np.int32)
IDENTITY = Identity({}, "weights")
ROOM, ROW = 77, 1


class Side:
    """Stands for a manager."""

    rank, has_stages, http_address = 0, False, None
    kv_args = SimpleNamespace(page_size=1)
    pools = SimpleNamespace(state_tables=lambda *_: {})
    identity = SimpleNamespace(context=lambda req: b"", of=lambda lora_id: IDENTITY)

    def __init__(self, stack, device="cpu", timeout_s=60, hidden_size=16, num_top=128):
        import torch
        from sglang.srt.disaggregation.utils import MetadataBuffers

        from kvferry.engines.sglang.metadata import MetadataRows

        self.pool = torch.zeros(16, 1, 64, device=device)
        table = kf.PageTable([kf.LayerGroup("full", [kf.Buffer(self.pool, "block token dim", 0, "latent")])])
        config = kf.TransceiverConfig(timeout_s=timeout_s)
        self.transceiver = stack.enter_context(kf.Transceiver(table, model="m", config=config))
        self.rows = MetadataBuffers(2, hidden_size, torch.bfloat16, 0, num_top)
        self.metadata = MetadataRows(self.rows)

    def note(self, **fields):
        request = {"origin_input_ids": PROMPT, "output_ids": array("q"), "bootstrap_room": ROOM, "vocab_size": 100}
        request |= {"lora_id": None, "disagg_prefill_dp_rank": None, "return_sampling_mask": False}
        request |= {"return_logprob": True, "logprob": SimpleNamespace(top_logprobs_num=2)}
        request |= {"rid": "its-id", "time_stats": SimpleNamespace(trace_ctx=SimpleNamespace(tracing_enable=False))}
        self.newest_request = SimpleNamespace(**request | fields)

    def sender(self):
        from kvferry.engines.sglang.sender import Sender

        self.note()
        sender = Sender(mgr=self, bootstrap_addr="", bootstrap_room=ROOM)
        sender.init(len(PAGES), ROW)
        return sender

    def receiver(self, prefill, **fields):
        from kvferry.engines.sglang.receiver import Receiver

        self.note(**fields)
        receiver = Receiver(mgr=self, bootstrap_addr=prefill.transceiver.address, bootstrap_room=ROOM)
        receiver.init(0)
        return receiver


@pytest.fixture
def side():
    with ExitStack() as stack:
        yield lambda **options: Side(stack, **options)


def meet(prefill, decode):
    sender, receiver = prefill.sender(), decode.receiver(prefill)
    receiver.send_metadata(PAGES, ROW)
    wait_for(lambda: sender.poll() == WAITING, 30, "the receiver")
    return sender, receiver


def end_of(hand_off):
    wait_for(lambda: hand_off.poll() in (FAILED, SUCCESS), 30, "the end")
    return hand_off.poll()


def reason_of(hand_off):
    assert end_of(hand_off) == FAILED
    with pytest.raises(Exception, match="KVTransferError") as raised:
        hand_off.failure_exception()
    return raised.value.failure_reason


def test_a_chunk_is_copied_only_after_its_event(side):
    prefill, decode = side(), side()
    sender, receiver = meet(prefill, decode)
    sender._next_send_wait_event = SimpleNamespace(query=lambda: bool(prefill.pool.all()))
    sender.send(PAGES[:4], num_kv_tokens=4)
    sender.send(PAGES[4:], num_kv_tokens=4)
    time.sleep(0.2)
    assert (sender.poll(), receiver.poll()) == (TRANSFERRING, TRANSFERRING)
    prefill.pool[:] = 1
    assert (end_of(receiver), end_of(sender)) == (SUCCESS, SUCCESS)
    assert decode.pool[1:9].all()


@pytest.mark.gpu
@pytest.mark.parametrize("has_event", [True, False], ids=["event", "control"])
def test_a_prefix_waits_for_the_forward_stream(side, has_event):
    import torch

    prefill, decode = side(device="cuda"), side(device="cuda")
    prefill.pool.fill_(0)  # so that no kernel is loaded later, which would wait for the GPU
    sender, receiver = meet(prefill, decode)
    forward = torch.cuda.Stream()
    with torch.cuda.stream(forward):
        torch.cuda._sleep(4_000_000_000)
        prefill.pool.fill_(1)
    if has_event:
        sender._next_send_wait_event = forward.record_event()
    sender.send(PAGES, num_kv_tokens=8)
    assert end_of(receiver) == SUCCESS
    assert bool(decode.pool[1:9].all()) == has_event


def test_waiting_for_pages_or_for_a_turn_is_no_stall(side):
    prefill, decode = side(timeout_s=1), side(timeout_s=1)
    receiver, sender = decode.receiver(prefill), prefill.sender()
    time.sleep(2)
    assert (sender.poll(), receiver.poll()) == (BOOTSTRAPPING, WAITING)
    receiver.send_metadata(PAGES, ROW)
    for _ in range(20):
        time.sleep(0.1)
        sender.poll()
    sender.send(PAGES, num_kv_tokens=8)
    assert end_of(receiver) == SUCCESS


def test_a_receiver_without_pages_releases_its_sender(side):
    prefill = side()
    sender = prefill.sender()
    side().receiver(prefill).abort()
    assert end_of(sender) == FAILED
    assert sender.failed_by_requested_abort()


def test_the_row_arrives_though_the_drafters_differ(side):
    prefill, decode = side(), side(hidden_size=32)
    sender, receiver = meet(prefill, decode)
    prefill.rows.output_ids[ROW, 0] = 42
    sender.send(PAGES, num_kv_tokens=8)
    assert end_of(receiver) == SUCCESS
    assert (decode.rows.output_ids[ROW, 0].item(), decode.rows.bootstrap_room[ROW, 0].item()) == (42, ROOM)


def test_rows_of_another_size_are_refused(side):
    sender, receiver = meet(side(), side(num_top=64))
    sender.send(PAGES, num_kv_tokens=8)
    assert reason_of(receiver) == "output_top_logprobs_val has 512 bytes on prefill and 256 on decode"


def failures_in(caplog, count):
    wait_for(lambda: caplog.text.count(" failed") >= count, 30, "the log")
    time.sleep(0.2)
    return sorted(message for message in caplog.messages if " failed" in message)


def test_a_failed_transfer_is_logged_once_on_each_side(side, caplog):
    prefill = side()
    sender, receiver = prefill.sender(), side().receiver(prefill, origin_input_ids=PROMPT[::-1], rid="other-id")
    receiver.send_metadata(PAGES, ROW)
    assert end_of(sender) == FAILED
    sender.send(PAGES, num_kv_tokens=8)
    assert reason_of(sender)
    assert reason_of(receiver)
    of_decode, of_prefill = failures_in(caplog, 2)
    assert "request_id 'other-id'" in of_decode
    assert "request_id 'its-id'" in of_prefill


def test_what_the_adapter_refuses_is_logged_once_and_an_abort_is_not(side, caplog):
    side().sender().abort()
    sender, receiver = meet(side(), side(num_top=64))
    sender.send(PAGES, num_kv_tokens=8)
    assert end_of(receiver) == FAILED
    assert failures_in(caplog, 1) == [f"hand-off '77' failed: {reason_of(receiver)} (request_id 'its-id')"]


def test_an_offer_outlasts_the_schedulers_loop(side):
    from kvferry.engines.sglang.manager import Manager

    prefill, decode = side(), side()
    prefill._is_prefill = True
    sender, receiver = prefill.sender(), decode.receiver(prefill)
    sender.send(PAGES, num_kv_tokens=8)
    threading.Timer(0.2, receiver.send_metadata, (PAGES, ROW)).start()
    Manager._shut_down(prefill, release=prefill.transceiver.close)
    assert end_of(receiver) == SUCCESS


def from_another_engine(side, token):
    prefill, decode = side(), side()
    aux = IDENTITY.aux(0) | {FIRST_TOKEN: msgspec.to_builtins(token)}
    prefill.transceiver.send(str(ROOM), blocks={"full": PAGES}, tokens=8, tag=prompt_tag(PROMPT), aux=aux)
    decode.rows.cached_tokens.fill_(5)
    receiver = decode.receiver(prefill)
    receiver.send_metadata(PAGES, ROW)
    return receiver, decode.rows


def test_another_engines_first_token_becomes_a_row(side):
    receiver, rows = from_another_engine(side, SampledToken(9, -0.5, [(9, -0.5), (3, -2.0), (4, -3.0)]))
    assert end_of(receiver) == SUCCESS
    token, cached, logprob, _, top, top_ids, *_ = rows.get_buf(ROW)
    assert (token[0], cached[0], logprob[0]) == (9, 0, -0.5)
    assert (top[:3].tolist(), top_ids[:2].tolist()) == ([-0.5, -2.0, 0], [9, 3])


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (None, "needs the first token"),
        (SampledToken(9), "fewer log-probabilities"),
        (SampledToken(9, -1.0, [(9, -1.0)]), "fewer log-probabilities"),
        (SampledToken(100, -1.0, [(1, -1.0)] * 2), "not in the vocabulary"),
        (SampledToken(1 << 40, -1.0, [(1, -1.0)] * 2), "needs the first token"),
    ],
)
def test_a_first_token_that_will_not_do_fails_its_request(side, token, message):
    assert message in reason_of(from_another_engine(side, token)[0])
