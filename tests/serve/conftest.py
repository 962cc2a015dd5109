import functools

import pytest

from kvferry.engines.transformers.settings import ModelSource
from kvferry.engines.transformers.text import Tokenizer
from tests.engines.transformers import tiny

pytest.importorskip("aiohttp")
pytest.importorskip("prometheus_client")


class Reference:
    """A tiny model on disk, and the text that transformers alone gives for a prompt."""

    def __init__(self, family, folder):
        self.folder = tiny.save(family, folder)
        self.model = tiny.build(family)
        self.tokenizer = Tokenizer(ModelSource(self.folder))
        self.text = functools.cache(self._text)

    def _text(self, prompt, count):
        return self.tokenizer.decode(tiny.greedy(self.model, self.tokenizer.encode(prompt), count))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Reference("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    return Reference("deepseek_v3", tmp_path_factory.mktemp("deepseek"))


@pytest.fixture
def play(llama, monkeypatch):
    from tests.serve.stand_ins import player  # needs aiohttp

    return player(llama, monkeypatch)


@pytest.fixture
def operate(llama, monkeypatch):
    from tests.serve.cluster import operator  # needs aiohttp

    return operator(llama, monkeypatch)
