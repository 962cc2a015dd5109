"""The routers and their tables alone, over workers that are only records."""

import random
from collections import Counter
from contextlib import ExitStack

import pytest

from kvferry.deployment.serving_keys import Conditional, RouterConfig, Servers
from kvferry.serve import prefix_cache, prefix_table
from kvferry.serve.prefix_cache import PrefixCache
from kvferry.serve.prefix_table import Entry, PrefixTable
from kvferry.serve.router import Router
from kvferry.serve.turn import Turn

SYSTEM = {"role": "system", "content": "Answer as a ferryman would. " * 200}
BOTH = pytest.mark.parametrize("kind", ["conversation", "kv_cache_aware"])


class Worker:
    healthy = answers = True
    is_leaving = False
    sglang = None
    num_requests = num_tokens = 0
    prefix_cache = PrefixCache()

    def __init__(self, address, role):
        self.address, self.role, self.incarnation, self.cut_off_from = address, role, object(), set()


def router_of(kind, num_workers=3, role="generation", conditional=None, **keys):
    workers = [Worker(number, role) for number in range(num_workers)]
    return Router(workers, Servers(router=RouterConfig(kind, **keys)), conditional)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def turn_of(prompt, conversation=None, **fields):
    turn = Turn({"messages": prompt} | fields, None) if isinstance(prompt[0], dict) else Turn(fields, prompt)
    turn.conversation = conversation
    return turn


def ask(router, prompt, answer="Aye.", ticket=None, **fields):
    """The number of the worker that answers."""
    turn = turn_of(prompt, **fields)
    with router.choose(turn, 1, set()) as worker:
        turn.has_begun, turn.ticket = worker.role == "generation", ticket
        message = answer if isinstance(answer, dict) else assistant(answer)
        turn.add({"choices": [{"message": message} if turn.is_chat else {"text": answer, "token_ids": answer}]})
    return worker.address


def take(router, prompt):
    return router.conversations.take_ticket(turn_of(prompt), Worker("prefill", "context"))


def words(seed, count):
    return " ".join(random.Random(seed).choices(["pier", "tide", "rope", "gull", "hull", "fog"], k=count))


@BOTH
@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.parametrize("form", ["chat", "text", "ids"])
def test_conversations_behind_one_system_prompt_spread_and_then_stay(kind, role, form):
    router, order = router_of(kind, role=role), random.Random(1)
    as_form = {"chat": lambda make, text: [make(text)], "text": lambda _, text: text}
    say = as_form.get(form, lambda _, text: list(text.encode()))
    histories = [[SYSTEM] if form == "chat" else say(None, SYSTEM["content"]) for _ in range(30)]
    homes = {}
    for round in range(3):
        for number in order.sample(range(30), 30):
            prompt = histories[number] + say(user, f"{number}: {words(round, 5)}")
            answer = words(100 * round + number, 20)
            worker = ask(router, prompt, list(answer.encode()) if form == "ids" else answer)
            assert homes.setdefault(number, worker) == worker
            histories[number] = prompt + say(assistant, answer)
    assert max(Counter(homes.values()).values()) <= 11
    assert router.num_choices["conversation"] == 60


@BOTH
def test_a_warm_up_with_the_preamble_alone_does_not_draw_every_question(kind):
    router, preamble = router_of(kind), SYSTEM["content"]
    ask(router, preamble, " The", ticket="warm-up")
    homes = Counter(ask(router, f"{preamble} Question {number}", ticket="its own") for number in range(30))
    assert max(homes.values()) <= 13
    assert take(router, f"{preamble} Quay?") is None


@BOTH
def test_an_edited_history_and_dropped_reasoning_find_their_worker(kind):
    router = router_of(kind)
    first = [user("Where to?")]
    home = ask(router, first, "<think>Hm.</think>North.")
    second = [*first, assistant("North."), user("How far?")]
    assert ask(router, second, assistant("A mile.", reasoning="Let me see.")) == home
    assert ask(router, [*second, assistant("A mile."), user("And back?")]) == home
    assert ask(router, [*first, assistant("North."), user(words(1, 2000))]) == home
    assert ask(router, [user("Where from?")]) != home


@BOTH
def test_a_client_may_name_its_conversation(kind):
    router = router_of(kind, max_sessions=2)
    homes = [ask(router, f"first {name}", conversation=name) for name in (b"a", b"b", b"c")]
    assert [ask(router, f"unlike {name}", conversation=name) for name in (b"c", b"b")] == [homes[2], homes[1]]
    assert router.num_choices["conversation"] == 2
    ask(router, "forgotten", conversation=b"a")
    assert router.num_choices["conversation"] == 2


@pytest.mark.parametrize(
    ("keys", "follows"),
    [
        ({}, True),
        ({"match_threshold": 0.95}, False),
        ({"hash_skip_count": 800}, False),
        ({"tokens_per_block": 2048}, False),
    ],
    ids=str,
)
def test_the_conversation_router_follows_a_prefix_that_is_most_of_the_prompt(keys, follows):
    router, document = router_of("conversation", **keys), list(range(1000))
    home = ask(router, [*document, 1], [])
    assert (ask(router, document + [2] * 100, []) == home) == follows


@pytest.mark.parametrize(("load_weight", "follows"), [(0.25, True), (4, False)])
def test_the_cache_aware_router_weighs_blocks_against_requests(load_weight, follows):
    router, document = router_of("kv_cache_aware", load_weight=load_weight), list(range(320))
    home = ask(router, [*document, 1], [])
    router.workers[home].num_requests = 3
    assert (ask(router, [*document, 2], []) == home) == follows


@BOTH
def test_a_conversation_moves_off_a_worker_at_its_cap_and_stays_moved(kind):
    router = router_of(kind, load_cap=0.5, max_batch_size=4)
    home = ask(router, "One.")
    router.workers[home].num_requests = 2
    moved = ask(router, "One.Aye.Two.")
    router.workers[home].num_requests = 0
    assert home != moved == ask(router, "One.Aye.Two.Aye.Three.")


def test_a_burst_of_one_document_follows_its_first_request_to_prefill():
    router = router_of("kv_cache_aware", role="context")
    with ExitStack() as stack:
        turns = [turn_of([SYSTEM, user(str(number))]) for number in range(9)]
        homes = [stack.enter_context(router.choose(turn, 1, set())).address for turn in turns]
    assert homes[:4] == [0] * 4
    assert max(Counter(homes).values()) == 4


@pytest.mark.parametrize("field", ["cache_salt", "chat_template_kwargs", "tools"])
def test_prompts_share_nothing_across_what_changes_their_cache(field):
    router = router_of("kv_cache_aware")
    assert ask(router, [SYSTEM, user("a")], **{field: "one"}) != ask(router, [SYSTEM, user("b")], **{field: "two"})


@pytest.mark.parametrize("event", ["restarts", "is down", "is removed"])
def test_a_worker_is_forgotten_when_it(event):
    router = router_of("conversation")
    worker = router.workers[ask(router, "One.", ticket="ticket", conversation=b"id")]
    if event == "restarts":
        worker.incarnation = object()
    elif event == "is down":
        worker.answers = worker.healthy = False
    else:
        router.remove(worker)
    assert (router.conversations.nbytes, take(router, "One.Aye.Two.")) == (0, None)
    ask(router, "One.Aye.Two.", conversation=b"id")
    assert not router.num_choices["conversation"]


@pytest.mark.parametrize("kind", ["round_robin", "kv_cache_aware"])
def test_a_ticket_goes_once_and_only_to_its_own_conversation(kind):
    router, opening = router_of(kind, num_workers=1), [SYSTEM, user("Hi")]
    ask(router, opening, "Hello.", ticket="first of A")
    ask(router, opening, "Hello.", ticket="first of B")
    assert (take(router, [SYSTEM, user("Good day")]), take(router, opening)) == (None, None)
    of_a, of_b = ([*opening, assistant("Hello."), user(name)] for name in "AB")
    tickets = {take(router, of_a)}
    ask(router, of_a, words(1, 300), ticket="second of A")
    assert tickets | {take(router, of_b)} == {"first of A", "first of B"}
    assert take(router, of_b) is None
    third = [*of_a, assistant(words(1, 300)), user("More")]
    assert take(router, third) == "second of A"
    ask(router, third, ticket="third of A")
    assert take(router, [*third[:-1], user("Edited")]) == "third of A"


@pytest.mark.parametrize("other", [[user("Hi there")], [user("Hi"), user("Anyone?")]])
def test_a_chat_that_only_begins_with_anothers_words_is_not_its_next_turn(other):
    router = router_of("kv_cache_aware", num_workers=1)
    ask(router, [SYSTEM, user("Hi")], "Hello.", ticket="its own")
    assert take(router, [SYSTEM, *other]) is None
    ask(router, [SYSTEM, *other])
    assert take(router, [SYSTEM, user("Hi"), assistant("Hello."), user("More")]) == "its own"


def test_a_chat_of_countless_parts_takes_no_memory_and_matches_nothing():
    router = router_of("kv_cache_aware", conditional=Conditional(50))
    chat = [user([{}] * 20_000)]
    ask(router, chat)
    assert len(turn_of(chat).prompt) < 100
    assert not stays(router, [*chat, assistant("Aye."), user("More")])


def test_tickets_count_towards_a_tables_bytes(monkeypatch):
    monkeypatch.setattr(prefix_table, "MAX_BYTES", 200_000)
    router = router_of("round_robin", num_workers=1)
    for number in range(10):
        ask(router, f"Prompt {number}.", ticket=str(number) * 60_000)
    ask(router, "Too long. " * 30_000, ticket="none")
    assert 180_000 < router.conversations.nbytes <= 200_000
    assert [bool(take(router, f"Prompt {number}.Aye.")) for number in range(10)] == [False] * 7 + [True] * 3
    assert router.conversations.nbytes < 1000


def stays(router, prompt):
    return router.prefills_locally(turn_of(prompt), set())


def test_a_request_stays_on_decode_while_little_is_left():
    router = router_of("kv_cache_aware", conditional=Conditional(50))
    assert not stays(router, [5])
    ask(router, [1] * 500, [2] * 500)
    assert stays(router, [1] * 500 + [2] * 500 + [3] * 50)
    assert not stays(router, [1] * 500 + [2] * 500 + [3] * 51)
    assert not stays(router, [1] * 500 + [4] * 500)
    assert not stays(router, [1] * 31 + [4])
    router.workers[0].prefix_cache = prefix_cache.NO_PREFIX_CACHE
    assert not stays(router, [1] * 501)


def test_reasoning_and_images_count_as_left_to_prefill():
    router, answer = router_of("kv_cache_aware", conditional=Conditional(50)), words(1, 300)
    ask(router, [user("Plain")], answer)
    ask(router, [user("Reasoned")], assistant(answer, reasoning_content="Hm."))
    assert stays(router, [user([{"type": "text", "text": "Plain"}]), assistant(answer), user("More")])
    assert not stays(router, [user("Reasoned"), assistant(answer), user("More")])
    for image in ({"image_url": "a.png"}, {"image_url": "a.png", "text": None}):
        assert not stays(router, [user("Plain"), assistant(answer), user([image])])


def test_what_a_workers_cache_has_pushed_out_is_not_counted_on():
    router = router_of("kv_cache_aware", num_workers=1, conditional=Conditional(50))
    router.workers[0].prefix_cache = PrefixCache(max_tokens=1400)
    prompts = [[0] * 1000 + [number] * 100 for number in range(1, 6)]
    for prompt in prompts:
        ask(router, prompt, [])
    assert [stays(router, [*prompt, 9]) for prompt in prompts] == [False, False, True, True, True]


def test_a_streamed_tool_call_is_the_one_that_the_client_sends_back():
    call = {"id": "1", "type": "function", "function": {"name": "sail", "arguments": '{"to": "pier"}'}}
    turn = turn_of([user("Go")])
    turn.has_begun = True
    functions = [{"name": "sail"}, {"arguments": '{"to": '}, {"arguments": '"pier"}'}]
    for delta in [assistant(""), *({"tool_calls": [{"index": 0, "function": function}]} for function in functions)]:
        turn.add({"choices": [{"index": 0, "delta": delta}, {"index": 1, "delta": {"content": "another"}}]})
    assert turn_of([user("Go"), assistant(None, tool_calls=[call])]).prompt.startswith(turn.prompt + turn.answer)
    assert turn.answer == b'sail{"to": "pier"}'


def test_a_table_finds_the_longest_prefix_and_keeps_its_counts():
    generator, table, held = random.Random(3), PrefixTable(max_entries=12), []

    def text():
        return bytes(generator.choices(b"ab", k=generator.randrange(1, 8)))

    for _ in range(400):
        if held and generator.random() < 0.3:
            table.remove(held.pop(generator.randrange(len(held))))
        held = [*held, Entry(text(), 1, 1)][-12:]
        table.add(held[-1])
        prompt = text()
        prefixes = {entry.text[:end] for entry in held for end in range(1, len(entry.text) + 1)}
        longest = max((len(prefix) for prefix in prefixes if prompt.startswith(prefix)), default=0)
        assert max(match.length for match in table.matches(prompt)) == longest
        assert table.nbytes == sum(entry.nbytes for entry in held)
        assert table._distinct_bytes == len(prefixes)


def test_vllms_metrics_tell_of_its_prefix_cache():
    def read(*engines):
        line = 'vllm:cache_config_info{{enable_prefix_caching="{}",engine="{}",kv_cache_size_tokens="{}"}} 1.0\n'
        lines = [line.format(is_on, number, size) for number, (is_on, size) in enumerate(engines)]
        return prefix_cache.of_vllm("vllm:num_requests_running 0.0\n" + "".join(lines))

    assert (read(), read((True, None)), read((True, 4096))) == (PrefixCache(), PrefixCache(), PrefixCache(4096))
    assert read((False, 4096)) == prefix_cache.NO_PREFIX_CACHE
    assert "2 data-parallel engines" in read((True, 4096), (True, 4096)).obstacle
