import json
import re
from pathlib import Path

import pytest

from kvferry.engines import ticket as module
from kvferry.engines.rooms import prompt_tag
from kvferry.engines.ticket import CLOCK_SLACK_S, FIELD, TicketError, TicketIssuer
from kvferry.keys import Keys

PROMPT = [5, 6, 7, 8]
TAG = prompt_tag(PROMPT)


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("source", ["127.0.0.1:7000/ab", "[::1]:7000/ab", "prefill-0.example:7000/ab"])
def test_a_ticket_survives_a_proxy(source):
    params = json.loads(json.dumps(TicketIssuer(Keys("k"), 60).issue("r", source, 4, TAG, dp_rank=2)))
    ticket = TicketIssuer(Keys("k"), 60).redeem(params | {"remote_host": "added by a proxy"})
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    assert (ticket.id, ticket.source, ticket.num_tokens, ticket.dp_rank) == ("r", source, 4, 2)


def test_every_altered_character_is_refused():
    office = TicketIssuer(Keys("k"), 60)
    text = office.issue("r", "here", 4, TAG)[FIELD]
    for i, old in enumerate(text):
        with pytest.raises(TicketError, match="signature"):
            office.read({FIELD: text[:i] + ("B" if old == "A" else "A") + text[i + 1 :]})


@pytest.mark.parametrize("text", [None, 7, ["a"], "", ".", "é.é", "\ud800.a", "a" * 5000])
def test_junk_is_refused(text):
    with pytest.raises(TicketError):
        TicketIssuer(Keys("k"), 60).redeem({FIELD: text})


def test_the_manuals_recipe_signs_a_ticket():
    manual = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    ticket = TicketIssuer(Keys("k"), 60).redeem(names["kv_transfer_params"]("k", "10.0.0.1", 8998, 7, PROMPT))
    assert (ticket.id, ticket.source, ticket.num_tokens, ticket.tag) == ("7", "10.0.0.1:8998", 4, TAG)


def test_another_key_is_refused():
    with pytest.raises(TicketError, match="another key"):
        TicketIssuer(Keys("a"), 60).redeem(TicketIssuer(Keys("b"), 60).issue("r", "here", 4, TAG))


def test_another_format_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "_FORMAT", "v9")
        params = TicketIssuer(Keys("k"), 60).issue("r", "here", 4, TAG)
    with pytest.raises(TicketError, match="format v9"):
        TicketIssuer(Keys("k"), 60).redeem(params)


@pytest.mark.parametrize(("ttl_s", "slack_s"), [(60, 60), (600, CLOCK_SLACK_S)])
def test_a_ticket_works_once_and_is_forgotten_only_when_stale(ttl_s, slack_s):
    clock = Clock()
    office = TicketIssuer(Keys("k"), ttl_s, clock)
    params = office.issue("r", "here", 4, TAG)
    office.redeem(params)
    clock.now += ttl_s + slack_s
    with pytest.raises(TicketError, match="already used"):
        office.redeem(params)
    clock.now += 1
    with pytest.raises(TicketError, match="expired"):
        office.redeem(params)
    assert not office._used


def test_a_ticket_is_bound_to_its_prompt():
    office = TicketIssuer(Keys("k"), 60)
    ticket = office.redeem(office.issue("r", "here", 4, prompt_tag(PROMPT, b"adapter")))
    ticket.check_prompt([*PROMPT, 9], b"adapter")
    for prompt, context in [([5, 6, 7, 9], b"adapter"), (PROMPT[:3], b"adapter"), (PROMPT, b"")]:
        with pytest.raises(TicketError, match="another prompt"):
            ticket.check_prompt(prompt, context)
