"""What prefill computes in each turn of a chat, without and with `bidirectional_kv_xfer`, in real vLLM servers.

    python -m benchmarks.vllm_turns [--gpu]

Each prompt is the last one, its answer and a new question, as token ids. After five turns comes one whose history has
another token in the middle of the last answer. All modes have the same chats, under a `cache_salt` of their own.
"""

import statistics
import time
from dataclasses import dataclass

from benchmarks.vllm_gpu import PEER, in_turns
from benchmarks.vllm_rig import block_size, check_loaded, counting, make_parser, save, started
from tests.engines.vllm.gpu.models import prompt_of
from tests.engines.vllm.servers import Server, ferry

NUM_TURNS = 5
QUESTION_TOKENS = 50
BIDIRECTIONAL = {"bidirectional_kv_xfer": True}
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
BASELINE = "kvferry without"


@dataclass
class Mode:
    name: str
    prefill: Server
    decode: Server
    reuses: bool
    """Whether decode's `kv_transfer_params` go to the next turn's prefill, as vLLM's multi-turn proxy has it."""
    num_chats: int = 0

    def chat(self, answer_tokens, num_turns=NUM_TURNS):
        """A sample for each turn, and one for the edited history."""
        self.num_chats += 1
        samples, history, offer = [], [], None
        for turn in range(num_turns + 1):
            is_edited, num_kept = turn == num_turns, len(history)
            prompt = history + prompt_of(QUESTION_TOKENS, f"{self.num_chats} {turn}")
            if is_edited:
                num_kept -= answer_tokens // 2
                prompt[num_kept] ^= 1
            sample, answer = self._turn(prompt, offer, 1 if is_edited else answer_tokens)
            samples.append(sample | {"new": len(prompt) - num_kept})
            history = prompt + answer["choices"][0]["token_ids"]
            offer = answer["kv_transfer_params"] if self.reuses else None
        return samples

    def _turn(self, prompt, offer, max_tokens):
        """NixlConnector has no offer in a streamed answer, so decode's part of the time is vLLM's own figure."""
        salt = f"{self.name} {self.num_chats}"
        with counting(self.prefill) as on_prefill, counting(self.decode) as on_decode:
            began = time.perf_counter()
            first = self.prefill.complete(prompt, (offer or {}) | FOR_PREFILL, max_tokens=1, cache_salt=salt)
            prefill_s = time.perf_counter() - began
            answer = self.decode.complete(prompt, first["kv_transfer_params"], max_tokens=max_tokens, cache_salt=salt)
        check_loaded(on_decode, prompt, self.name)
        sample = {
            "tokens": len(prompt),
            "prompt_hash": hash(tuple(prompt)),
            "computed": on_prefill["computed"],
            "loaded": on_prefill["loaded"],
            "first_token_s": prefill_s + on_decode["first_token_s"],
            "logprob": answer["choices"][0]["logprobs"]["token_logprobs"][0],
        }
        return sample, answer


def logprob_gap(samples, references):
    """The largest, among the chats whose earlier answers were the same in both modes."""
    pairs = [pair for pair in zip(samples, references, strict=True) if pair[0]["prompt_hash"] == pair[1]["prompt_hash"]]
    return f"{max(abs(ours['logprob'] - theirs['logprob']) for ours, theirs in pairs):.1e}" if pairs else "unknown"


def report(chats, has_real_weights):
    for turn in range(NUM_TURNS + 1):
        samples = {name: [chat[turn] for chat in rows] for name, rows in chats.items()}
        label = "An edited history" if turn == NUM_TURNS else f"Turn {turn + 1}"
        print(f"{label}: {samples[BASELINE][0]['tokens']:,} tokens, of which {samples[BASELINE][0]['new']:,} are new")
        for name, rows in samples.items():
            computed = max(row["computed"] for row in rows)
            first_token_ms = 1e3 * statistics.median(row["first_token_s"] for row in rows)
            line = f"  {name}: prefill computes {computed:,}, first token {first_token_ms:,.0f} ms"
            if has_real_weights and name != BASELINE:
                line += f", its log-probability is off by {logprob_gap(rows, samples[BASELINE])}"
            if computed < rows[0]["new"]:
                line += ". IT USED THE CACHE OF OTHER TOKENS"
            print(line)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--answer", type=int, default=400, help="tokens in each answer")
    parser.add_argument("--chats", type=int, default=1, help="for each mode")
    args = parser.parse_args()
    connectors = {"prefill": ferry("kv_producer", **BIDIRECTIONAL), "decode": ferry("kv_consumer", **BIDIRECTIONAL)}
    if not args.no_nixl:
        nixl = {"kv_connector": PEER, "kv_connector_extra_config": BIDIRECTIONAL}
        connectors["nixl-prefill"] = nixl | {"kv_role": "kv_producer"}
        connectors["nixl-decode"] = nixl | {"kv_role": "kv_consumer"}
    with started(args, connectors) as servers:
        pair = servers["prefill"], servers["decode"]
        modes = [Mode(BASELINE, *pair, reuses=False), Mode("kvferry with", *pair, reuses=True)]
        if not args.no_nixl:
            modes.append(Mode(f"{PEER} with", servers["nixl-prefill"], servers["nixl-decode"], reuses=True))
        for mode in modes:
            mode.chat(args.answer, num_turns=1)  # connects the two sides in both directions
        print(f"Blocks of {block_size(pair[0])} tokens. The most tokens and the median time of {args.chats} chat(s).")
        chats = in_turns(modes, args.chats, lambda mode: mode.chat(args.answer))
        save(args, "turns", chats)
        report(chats, has_real_weights=not args.gpu)


if __name__ == "__main__":
    main()
