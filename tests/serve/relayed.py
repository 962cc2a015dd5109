"""Requests for an engine's own API, and the comparison of a pair's answer with one server's."""

import base64
import json

import pytest

from tests.serve.service import fetch

TEMPLATE = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and loop.last %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role }}> "
    "{% if m.content is string %}{{ m.content }}{% elif m.content %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}\n"
    "{% endfor %}assistant>"
)
"""Given to the workers by a flag, with the model's own mark for an image in place of IMAGE."""

_SCHEMA = {
    "type": "object",
    "properties": {"pier": {"enum": ["north", "south"]}},
    "required": ["pier"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "ferry", "parameters": _SCHEMA}}]
_CALL = {"id": "c1", "type": "function", "function": {"name": "ferry", "arguments": '{"pier": "north"}'}}
_TEXT = "The ferry leaves the north pier at noon, and takes whoever waits."
_OTHER = "Seven ladders lean against the harbour wall, each a little shorter."
_USER = {"role": "user", "content": _TEXT}
_HISTORY = [_USER, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "tool_call_id": "c1", "content": "5"}]
_CHAT = {"messages": [_USER], "logprobs": True}

REQUESTS = {
    "logprobs": {"prompt": _TEXT, "logprobs": 3},
    "unknown fields": {"prompt": _TEXT, "logprobs": 1, "no_such_field": {"a": 1}, "repetition_penalty": 1.5},
    "min_tokens": {"prompt": _TEXT, "logprobs": 1, "min_tokens": 4, "logit_bias": {"256": 100}},
    "stop": {"prompt": _TEXT, "logit_bias": {"65": 100}, "stop": "b"},
    "several texts": {"prompt": [_TEXT, _OTHER, _TEXT[::-1]], "logprobs": 1},
    "several lists": {"prompt": [list(range(40, 90)), list(range(9, 80))], "logprobs": 1},
    "n": {"prompt": [_TEXT, _OTHER], "n": 2, "temperature": 1, "top_k": 1, "logprobs": 1},
    "echo": {"prompt": [_TEXT, _OTHER], "echo": True},
    "echo with logprobs": {"prompt": [_TEXT, _OTHER], "echo": True, "logprobs": 2},
    "echo with one token": {"prompt": list(range(40, 90)), "echo": True, "logprobs": 1, "max_tokens": 1},
    "chat": _CHAT | {"top_logprobs": 2, "max_completion_tokens": 5},
    "chat with n": _CHAT | {"n": 3, "temperature": 1, "top_k": 1},
    "developer": _CHAT | {"messages": [{"role": "developer", "content": "Be brief."}, _USER]},
    "history of tools": _CHAT | {"messages": _HISTORY, "tools": _TOOLS},
    "named tool": _CHAT
    | {"tools": _TOOLS, "tool_choice": {"type": "function", "function": {"name": "ferry"}}, "max_tokens": 120},
    "required tool": _CHAT | {"tools": _TOOLS, "tool_choice": "required", "max_tokens": 120},
    "schema": _CHAT
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}, "max_tokens": 60},
}
REFUSED = [
    {"prompt": _TEXT, "top_p": 7},
    {"prompt": _TEXT, "min_tokens": 7},
    {"prompt": _TEXT, "max_tokens": 1025},
    {"prompt": _TEXT * 20},
    {"prompt": [5, 9999]},
    {"prompt": _TEXT, "logprobs": 5000},
    {"messages": [{"role": "system", "content": "The template raises."}]},
    {"messages": []},
    {"messages": [_USER], "tools": 5},
]
_OF_ONE_ANSWER = ("id", "created", "model", "system_fingerprint", "metadata")


def with_image(shade):
    pixels = base64.b64encode(b"P6 56 56 255\n" + bytes([shade, 0, 255 - shade]) * 56 * 56).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{pixels}"}}
    return _CHAT | {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}


def num_prompts(fields):
    prompt = fields.get("prompt", "")
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1


def send(url, fields):
    route = "chat/completions" if "messages" in fields else "completions"
    streaming = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
    return fetch(f"{url}/v1/{route}", {"temperature": 0, "max_tokens": 6} | streaming | fields)


def ask(url, fields):
    """The answer as a flat dict. Chunks are joined, since where an engine cuts a stream depends on its timing."""
    status, text = send(url, fields)
    assert status == 200, text
    if not fields.get("stream"):
        return dict(_leaves(json.loads(text)))
    chunks = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    assert [bool(chunk.get("usage")) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            choices[choice["index"]] = _join(choices.get(choice["index"]), choice)
    for choice in choices.values():
        if calls := choice.get("delta", {}).get("tool_calls"):
            choice["delta"]["tool_calls"] = [_join(None, *calls)]
    return dict(_leaves({"choices": choices, "usage": chunks[-1]["usage"]}))


def check_same(url, aggregated_url, fields):
    answer = ask(url, fields)
    assert answer == pytest.approx(ask(aggregated_url, fields), abs=1e-3)
    return answer


def _join(whole, *pieces):
    for piece in pieces:
        if isinstance(whole, dict) and piece:
            whole = {name: _join(whole.get(name), piece.get(name)) for name in whole | piece}
        elif isinstance(whole, str | list) and piece:
            whole = whole + piece
        elif piece is not None and not whole:
            whole = piece
    return whole


def _leaves(value, path=""):
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name not in _OF_ONE_ANSWER:
                yield from _leaves(item, f"{path}/{name}")
    elif value is not None:
        yield path, value
