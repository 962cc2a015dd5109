import pytest

from kvferry.serve import api
from kvferry.serve.http import ApiError


def test_fields_that_ask_for_nothing_are_accepted():
    fields = {"tool_choice": "auto", "parallel_tool_calls": False, "service_tier": "auto", "prompt_cache_key": "k"}
    streaming = {"include_usage": None, "include_obfuscation": False}
    body = {"prompt": "Hi", "stream_options": streaming} | fields
    assert api.parse(api.clean(body), api.CompletionRequest) == api.CompletionRequest(prompt="Hi")


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"stream_options": {"include_obfuscation": True}}])
def test_the_same_fields_are_refused_where_they_ask_for_something(fields):
    with pytest.raises(ApiError, match=next(iter(fields))):
        api.parse(api.clean({"prompt": "Hi"} | fields), api.CompletionRequest)
