"""How much of the hand-off streaming hides behind prefill, in real vLLM servers.

    python -m benchmarks.vllm_streaming [--gpu]

An aggregated server, a kvferry pair without and with streaming, and a NixlConnector pair take turns on new prompts.
kvferry's link is a relay, set for each length so that an unstreamed transfer takes half as long as prefill.
NixlConnector does not stream, and its link is not shaped: UCX finds its peer by itself, so no relay fits between them.
On a GPU, which all servers share, prefill also streams to a decode that keeps off it meanwhile: see `vllm_host_pool`.
"""

import itertools
import json
import math
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.slow_link import slow_link_to
from benchmarks.vllm_gpu import PEER, in_turns, quartiles
from benchmarks.vllm_rig import block_size, check_loaded, counting, make_parser, save, started
from kvferry.engines.kv_path import ROUTE
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import Keys
from tests.engines.vllm.gpu.gpu_servers import post
from tests.engines.vllm.gpu.models import prompt_of
from tests.engines.vllm.servers import completion, ferry, free_port, wait_for

CPU_LENGTHS = [1024, 4096, 8192]
GPU_LENGTHS = [8192, 32768, 131072]
GPU_WARM_UP_TOKENS = 20001
LINK_SHARE = 0.5
"""An unstreamed transfer's time over prefill's."""
CALIBRATION_S = 3
TIMEOUT_S = 600
PLAIN = {"logprobs": None, "return_token_ids": False}
# The answer goes on after its second token, so that no timed step also frees the request's blocks.
STREAM = PLAIN | {
    "max_tokens": 4,
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
TO_HOST = "streamed to host memory"
LABELS = {"prefill_s": "prefill", "after_prefill_s": "wait after it", "second_token_s": "second token"}

_seeds = itertools.count()


def new_prompt(length):
    return prompt_of(length, next(_seeds))


def begin(server, prompt, params, options):
    return server.begin("/v1/completions", completion(prompt, params, **options))


def token_times(connection):
    """When each token of a streamed answer came."""
    times = []
    with closing(connection):
        for line in connection.getresponse():
            now = time.perf_counter()
            if b'"usage"' in line:
                times += [now] * (json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"] - len(times))
            elif line.strip() not in (b"", b"data: [DONE]"):
                raise RuntimeError(f"the server answered {line}")
    return times


class Mode:
    """A way to serve a request. `prefill` computes the prompt, and `decode` gives the answer."""

    def __init__(self, name, prefill, decode):
        self.name, self.prefill, self.decode = name, prefill, decode

    def serve(self, prompt):
        """The time at which prefill ended, and those of the answer's tokens."""
        raise NotImplementedError

    def measure(self, prompt):
        with counting(self.prefill) as on_prefill, counting(self.decode) as on_decode:
            began = time.perf_counter()
            prefill_ended, times = self.serve(prompt)
        if on_prefill["computed"] != len(prompt):
            raise RuntimeError(f"{self.name}: of {len(prompt)} tokens, prefill computed {on_prefill['computed']}")
        if self.decode is not self.prefill:
            check_loaded(on_decode, prompt, self.name)
        return {
            "prefill_s": on_prefill["prefill_s"],
            "prefill_answer_s": prefill_ended - began,
            "after_prefill_s": times[0] - prefill_ended,
            "first_token_s": times[0] - began,
            "second_token_s": times[1] - began,
            "rest_s": times[1] - prefill_ended,
        }


class Aggregated(Mode):
    def serve(self, prompt):
        times = token_times(begin(self.decode, prompt, None, STREAM))
        return times[0], times


class Unstreamed(Mode):
    def serve(self, prompt):
        params = self.prefill.prefill(prompt, **PLAIN)
        prefill_ended = time.perf_counter()
        return prefill_ended, token_times(begin(self.decode, prompt, params, STREAM))


class Streamed(Mode):
    """Does as a proxy would: signs an open ticket, and calls both sides at once."""

    def __init__(self, name, prefill, decode):
        super().__init__(name, prefill, decode)
        self._tickets = TicketIssuer(Keys(), TIMEOUT_S)
        wait_for(self._sources, 30, f"prefill to name its source at {ROUTE}")
        (self._source,) = self._sources()

    def _sources(self):
        return json.loads(post(self.prefill, ROUTE))["sources"]

    def serve(self, prompt):
        for_prefill, for_decode = self._tickets.issue_open(uuid.uuid4().hex, self._source)
        with closing(begin(self.prefill, prompt, for_prefill, PLAIN | {"max_tokens": 1})) as prefill:
            with ThreadPoolExecutor(1) as pool:
                times = pool.submit(lambda: token_times(begin(self.decode, prompt, for_decode, STREAM)))
                response = prefill.getresponse()
                answer, prefill_ended = response.read(), time.perf_counter()
            if response.status != 200:
                raise RuntimeError(f"prefill answered {answer}")
        return prefill_ended, times.result()


def measure_with_link(mode, prompt, link):
    """Also what crossed the link, and the connector's own time for the load."""
    prefill, decode = mode.prefill, mode.decode
    metric = "nixl_xfer_time_seconds" if mode.name == PEER else "kvferry_receive_seconds"
    count, total_s, carried = decode.metric(f"{metric}_count"), decode.metric(f"{metric}_sum"), link.carried_bytes
    sample = mode.measure(prompt)
    if decode is not prefill:
        wait_for(lambda: decode.metric(f"{metric}_count") > count, 10, "the transfer's metrics")
        sample |= {"transfer_s": decode.metric(f"{metric}_sum") - total_s, "link_bytes": link.carried_bytes - carried}
    prefill.wait_for_every_block()
    return sample


def last_token_step_s(decode, prompt):
    """Decode's step for the last token of a prompt that it has cached. No hand-off can take less."""
    with counting(decode) as counts:
        decode.complete(prompt, max_tokens=2, **PLAIN)
    if counts["computed"] != 1:
        raise RuntimeError(f"decode computed {counts['computed']} tokens of a prompt that it should have cached")
    return counts["prefill_s"]


def calibrate(unstreamed, length, link):
    """The request with the quickest prefill, of those that fit in a few seconds over a link without a limit."""
    link.set_rate(math.inf)
    samples, deadline = [], time.monotonic() + CALIBRATION_S
    while time.monotonic() < deadline:
        samples.append(measure_with_link(unstreamed, new_prompt(length), link))
    return min(samples, key=lambda sample: sample["prefill_s"])


def run_length(modes, length, link, args):
    unstreamed = modes["unstreamed"]
    unshaped = calibrate(unstreamed, length, link)
    rate = unshaped["link_bytes"] / (LINK_SHARE * unshaped["prefill_s"])
    link.set_rate(rate)
    round_s = (len(modes) + LINK_SHARE) * unshaped["prefill_answer_s"]
    rounds = args.rounds or min(max(int(args.seconds / round_s), 3), 15)
    print(
        f"\n{length:,} tokens, {unshaped['link_bytes'] / 1e6:,.0f} MB, {rounds} rounds. The link is set to"
        f" {rate / 1e6:,.0f} MB/s, and moves {unshaped['link_bytes'] / unshaped['transfer_s'] / 1e6:,.0f} unshaped"
    )
    floors_s = []

    def measure(mode):
        prompt = new_prompt(length)
        sample = measure_with_link(mode, prompt, link)
        if mode is unstreamed:
            floors_s.append(last_token_step_s(mode.decode, prompt))
        return sample

    samples = in_turns(list(modes.values()), rounds, measure)
    return {"tokens": length, "bytes_per_s": rate, "unshaped": unshaped, "floors_s": floors_s, "samples": samples}


def report(result):
    samples = result["samples"]

    def median(name, field):
        return statistics.median(sample[field] for sample in samples[name])

    def ratios(name, other, field):
        """Of the two samples of each round."""
        return [ours[field] / theirs[field] for ours, theirs in zip(samples[name], samples[other], strict=True)]

    def excess(name, other, field):
        return f"{quartiles([ratio - 1 for ratio in ratios(name, other, field)], 100)}%"

    for name, rows in samples.items():
        cells = [f"{label} {quartiles([row[field] for row in rows])}" for field, label in LABELS.items()]
        print(f"  {name}: {', '.join(cells)}")
    share = median("unstreamed", "transfer_s") / median("unstreamed", "prefill_s")
    print(f"  An unstreamed transfer takes {share:.0%} of prefill's time")
    if abs(share / LINK_SHARE - 1) > 0.3:
        print(f"  THAT IS NOT ABOUT {LINK_SHARE:.0%}: the relay is too slow here, or the machine is busy")
    floor = statistics.median(result["floors_s"]) / median("unstreamed", "after_prefill_s")
    print(f"  Decode's step for the last token: {quartiles(result['floors_s'])}, {floor:.1%} of the unstreamed wait")
    others = [f"{name} {excess(name, 'aggregated', 'second_token_s')}" for name in samples if name != "aggregated"]
    print(f"  Second token, over the aggregated server's: {', '.join(others)}")
    for name in filter(samples.get, ("streamed", TO_HOST)):
        waits = quartiles(ratios(name, "unstreamed", "after_prefill_s"), 100)
        in_engine, answer = (excess(name, "unstreamed", field) for field in ("prefill_s", "prefill_answer_s"))
        added_s = median(name, "rest_s") - median("aggregated", "rest_s")
        print(f"  {name.capitalize()}:")
        print(f"    Wait after prefill, of the unstreamed: {waits}%")
        print(f"    Prefill, over the unstreamed: {in_engine} in the engine, {answer} until its answer")
        print(f"    Added after prefill: {added_s / median('aggregated', 'second_token_s'):.1%} of the aggregated time")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", help="of prompts, each cut to end one token into a block")
    parser.add_argument("--seconds", type=float, default=20, help="for each length, which gets from 3 to 15 rounds")
    parser.add_argument("--rounds", type=int, choices=range(3, 100), metavar="N", help="in place of --seconds")
    args = parser.parse_args()
    lengths = args.lengths or (GPU_LENGTHS if args.gpu else CPU_LENGTHS)
    port = free_port()
    with slow_link_to(port) as link:
        connectors = {
            "aggregated": None,
            "prefill": ferry("kv_producer", backend="tcp", timeout_s=TIMEOUT_S, port=port, advertise_port=link.port),
            "decode": ferry("kv_consumer", backend="tcp", timeout_s=TIMEOUT_S),
        }
        if args.gpu:  # with the chunks that a GPU's pool would ask for
            on_host = ferry("kv_consumer", backend="tcp", timeout_s=TIMEOUT_S, chunk_mb=16)
            connectors["host-decode"] = on_host | {"kv_connector_module_path": "vllm_host_pool"}
        if not args.no_nixl:
            connectors["nixl-prefill"] = {"kv_connector": PEER, "kv_role": "kv_producer"}
            connectors["nixl-decode"] = {"kv_connector": PEER, "kv_role": "kv_consumer"}
        with started(args, connectors) as servers:
            alone, pair = servers["aggregated"], (servers["prefill"], servers["decode"])
            modes = [Aggregated("aggregated", alone, alone), Unstreamed("unstreamed", *pair)]
            if not args.no_nixl:
                modes.append(Unstreamed(PEER, servers["nixl-prefill"], servers["nixl-decode"]))
            modes.append(Streamed("streamed", *pair))
            if args.gpu:
                modes.append(Streamed(TO_HOST, servers["prefill"], servers["host-decode"]))
            block = block_size(alone)
            lengths = [(length - 2) // block * block + 1 for length in lengths]
            for mode in modes:  # connects each pair, and compiles what a GPU needs for a prompt of several chunks
                measure_with_link(mode, new_prompt(GPU_WARM_UP_TOKENS if args.gpu else block + 1), link)
            print(f"Medians, with quartiles. Times are in ms. {PEER} does not stream, and its link is not shaped.")
            results = []
            for length in lengths:
                results.append(run_length({mode.name: mode for mode in modes}, length, link, args))
                save(args, "streaming", results)
                report(results[-1])


if __name__ == "__main__":
    main()
