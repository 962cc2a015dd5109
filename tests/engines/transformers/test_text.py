import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from kvferry.engines.transformers.settings import ModelSource
from kvferry.engines.transformers.text import Detokenizer, Tokenizer
from kvferry.errors import UsageError
from tests.engines.transformers import tiny

ALPHABET = "ab é世🙂"


@pytest.fixture(scope="module")
def tokenizer(folder_of):
    return Tokenizer(ModelSource(folder_of("llama")))


@given(
    st.text(ALPHABET, min_size=1, max_size=5), st.text(ALPHABET, max_size=20), st.text(ALPHABET, min_size=1, max_size=3)
)
def test_the_pieces_are_the_text_up_to_the_stop_string(tokenizer, prompt, text, stop):
    stream, pieces = Detokenizer(tokenizer, tokenizer.encode(prompt), [stop]), []
    for token in [*tokenizer.encode(text), tiny.EOS]:
        pieces.append(stream.push(token, "stop" if token == tiny.EOS else None))
        if stream.stopped:
            break
    assert "".join(pieces) == text.partition(stop)[0]
    assert stream.stopped == (stop in text)


def test_half_a_character_at_the_end_is_not_lost(tokenizer):
    stream = Detokenizer(tokenizer, [1])
    first, second, _ = tokenizer.encode("世")
    assert (stream.push(first, None), stream.push(second, "length")) == ("", "\ufffd")


def test_a_folder_without_a_model_or_a_tokenizer_is_named(tmp_path):
    with pytest.raises(UsageError, match=f"cannot load the model '{tmp_path}'"):
        Tokenizer(ModelSource(str(tmp_path)))
    tiny.build("llama").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="tokenizer"):
        Tokenizer(ModelSource(str(tmp_path)))


@pytest.mark.parametrize("prompt", ["a", "世界"])
def test_a_run_of_byte_fallback_tokens_keeps_its_characters(tmp_path, prompt):
    """Such a tokenizer, like Llama 2's, spoils a whole run of byte tokens that begins inside a character."""
    vocabulary = {"a": 0} | {f"<0x{byte:02X}>": byte + 1 for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    tokenizer = Tokenizer(ModelSource(str(tmp_path)))
    stream, text = Detokenizer(tokenizer, tokenizer.encode(prompt)), "世界世a🙂\n\na"
    assert "".join(stream.push(token, None) for token in tokenizer.encode(text)) == text


def test_a_tokens_text_is_decoded_once(tokenizer, monkeypatch):
    [token] = tokenizer.encode("b", special=False)
    assert tokenizer.token_text(token) == "b"
    monkeypatch.setattr(tokenizer, "_tokenizer", None)
    assert tokenizer.token_text(token) == "b"
