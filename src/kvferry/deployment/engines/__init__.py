"""The engines whose settings describe a side. Each module has `read(reader, section)`, and a subclass of Side."""

from collections.abc import Callable

from kvferry.deployment.description import Side
from kvferry.deployment.engines import sglang, trtllm, vllm
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Section

ENGINES: dict[str, Callable[[Reader, Section], Side]] = {
    "trtllm": trtllm.read,
    "vllm": vllm.read,
    "sglang": sglang.read,
}


def read_side(reader: Reader, section: Section) -> Side:
    """Errors go to `reader`, and leave defaults in the side."""
    return ENGINES[section.engine](reader, section)
