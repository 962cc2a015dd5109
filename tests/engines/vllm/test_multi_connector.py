"""The connector in vLLM's MultiConnector, before an offloading connector on one server and after it on the other."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import FLAGS, MARKS, PLUGIN_PATH, TIMEOUT_S, TinyModel, random_prompt, transfers
from tests.engines.vllm.servers import CPU, ferry, running, several, wait_for

pytestmark = MARKS


def offloader(store):
    store.mkdir()
    return {
        "kv_connector": "SlowOffloader",
        "kv_connector_module_path": "offloader",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(store)},
    }


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multi")
    model = TinyModel(folder)
    setup = replace(CPU, environment=CPU.environment | {"PYTHONPATH": PLUGIN_PATH})
    ours = ferry(timeout_s=TIMEOUT_S)
    servers = {
        "before": several(ours, offloader(folder / "before")),
        "after": several(offloader(folder / "after"), ours | {"kv_connector": "NixlConnector"}),
    }
    arguments = {name: (connector, f"{FLAGS} --block-size=32", setup) for name, connector in servers.items()}
    with running(folder, model.path, **arguments) as (before, after):
        yield SimpleNamespace(model=model, folder=folder, before=before, after=after)


def run(pair, prefill, decode, prompt):
    """How prefill's offer has ended, and how many loads of kvferry's decode has counted."""

    def counts():
        return transfers(prefill, "send", "done"), transfers(prefill, "send", "declined")

    (done, declined), loads = counts(), transfers(decode, "receive", "done")
    pair.model.check(prompt, decode.complete(prompt, prefill.prefill(prompt)))
    wait_for(lambda: sum(counts()) == done + declined + 1, 30, "the offer to end")
    return "done" if counts()[0] > done else "declined", transfers(decode, "receive", "done") - loads


@pytest.mark.parametrize(("prefill", "decode", "again"), [("before", "after", "declined"), ("after", "before", "done")])
def test_the_first_connector_that_has_the_prompt_loads_it(pair, prefill, decode, again):
    """The second time, each side's offloader has the prompt's whole blocks."""
    prompt, prefill, decode = random_prompt(prefill), getattr(pair, prefill), getattr(pair, decode)
    assert run(pair, prefill, decode, prompt) == ("done", 1)
    assert run(pair, prefill, decode, prompt) == (again, again == "done")
    prefill.wait_for_every_block()
    decode.wait_for_every_block()


@pytest.mark.parametrize(("name", "other"), [("before", "after"), ("after", "before")])
def test_blocks_are_freed_only_once_both_connectors_let_go(pair, name, other):
    prefill, decode, hold = getattr(pair, name), getattr(pair, other), pair.folder / name / "hold"
    hold.touch()
    assert run(pair, prefill, decode, random_prompt(("held", name))) == ("done", 1)
    assert prefill.metric("kv_cache_usage_perc") > 0
    hold.unlink()
    prefill.wait_for_every_block()

    prompt = random_prompt(("offered", name))
    params = prefill.prefill(prompt)
    for seed in range(3):  # the offloader is done, and these would take the blocks if they were free
        prefill.complete(random_prompt(seed))
    assert prefill.metric("kv_cache_usage_perc") > 0
    pair.model.check(prompt, decode.complete(prompt, params))
    prefill.wait_for_every_block()
