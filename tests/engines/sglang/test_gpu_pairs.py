"""Real pairs on one GPU, in bfloat16 and with overlap scheduling, against one server with prefill's flags."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.engines.sglang.models import difference, gpu_model
from tests.engines.sglang.plugins.spoiler import HALF, NO_STATE
from tests.engines.sglang.servers import (
    GPU,
    MARKS,
    Server,
    generation,
    hand_over,
    loopback_only,
    started,
    wait_until_up,
)
from tests.engines.vllm.gpu.models import prompt_of
from tests.engines.vllm.servers import each

pytestmark = [*MARKS, pytest.mark.gpu]

ROUNDING = 0.15
"""Of a log-probability, where two runs add in another order."""
CHUNKS = "--chunked-prefill-size=256"
PAGES = "--page-size=16"
RADIX = "--disaggregation-decode-enable-radix-cache"
STATE = "--max-mamba-cache-size=64"
RANKS = "--cuda-graph-backend-decode=disabled --disable-custom-all-reduce"
EAGLE = "--speculative-algorithm=EAGLE --speculative-num-steps=2 --speculative-eagle-topk=1"
EAGLE += " --speculative-num-draft-tokens=3 --speculative-draft-model-path={draft}"


@dataclass(frozen=True)
class Case:
    model: str
    both: str = ""
    prefill: str = ""
    decode: str = ""
    tolerance: float = 0.0


CASES = {
    "llama": Case("llama", decode=f"{PAGES} {RADIX}"),
    "fp8": Case("llama", "--kv-cache-dtype=fp8_e4m3", prefill=PAGES),
    "pp2-to-one": Case("llama", prefill="--pp-size=2 --disable-custom-all-reduce", decode=PAGES),
    "eagle": Case("llama", EAGLE, prefill=PAGES),
    "drafts-on-decode-alone": Case("llama", decode=EAGLE, tolerance=ROUNDING),
    "window": Case("window", decode=PAGES),
    "mla": Case("mla", decode=PAGES),
    "mamba2": Case("mamba2", STATE),
    "gdn": Case("gdn", STATE),
    "mamba2-tp2-to-one": Case("mamba2", STATE, prefill=f"--tp-size=2 {RANKS}", tolerance=ROUNDING),
    "gdn-to-tp2": Case("gdn", STATE, decode=f"--tp-size=2 {RANKS}", tolerance=ROUNDING),
}
PROMPTS = [prompt_of(length, 0) for length in (5, 139, 256, 257, 700)]
LONGER = [PROMPTS[-1] + prompt_of(40, seed) for seed in range(12)]


def request(prompt, is_exact):
    """Where rounding could choose another token, all are forced. The runner-up's log-probability still tells."""
    body = generation(prompt, max_tokens=12)
    if not is_exact:
        body["sampling_params"]["logit_bias"] = {"7": 30.0}
    return body


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_pair_gives_the_answers_of_one_server(case, tmp_path):
    model = gpu_model(tmp_path, case.model)
    draft = gpu_model(tmp_path, "eagle") if EAGLE in (case.both, case.decode) else None
    with loopback_only(), ExitStack() as stack:
        one, prefill, decode = servers = [
            started(stack, Server(tmp_path / f"{role}.log", model, role, flags.format(draft=draft), GPU))
            for role, own in ((None, case.prefill), ("prefill", case.prefill), ("decode", case.decode))
            for flags in [f"--skip-tokenizer-init {CHUNKS} {case.both} {own}"]
        ]
        wait_until_up(*servers)

        def both_answers(body, room=None):
            _, (status, text) = hand_over(prefill, decode, body | prefill.room(room))
            assert status == 200, text
            return json.loads(text), json.loads(one.call("/generate", body)[1])

        for prompt in PROMPTS:
            split, whole = both_answers(request(prompt, is_exact=not case.tolerance))
            assert difference(split, whole) <= case.tolerance, len(prompt)
            if case.both == EAGLE:
                assert split["meta_info"]["spec_verify_ct"] == whole["meta_info"]["spec_verify_ct"]

        # Together and with prefix hits, so that pages are sent while a forward pass runs.
        for split, whole in each(both_answers, [request(prompt, is_exact=False) for prompt in LONGER + PROMPTS], 17):
            assert difference(split, whole) <= ROUNDING

        # A hybrid has so little attention that half of it may hide in the rounding.
        controls = {HALF: STATE not in case.both or not case.tolerance, NO_STATE: STATE in case.both}
        for room in filter(controls.get, controls):
            spoilt, whole = both_answers(request(prompt_of(150, room), is_exact=not case.tolerance), room)
            assert not difference(spoilt, whole) <= case.tolerance
        prefill.wait_for_every_page()
        decode.wait_for_every_page()
