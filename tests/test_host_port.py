import pytest

from kvferry.errors import UsageError
from kvferry.host_port import join_host_port, split_host_port


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("node-1:8001", "node-1", 8001), ("127.0.0.1:0", "127.0.0.1", 0), ("[::1]:65535", "::1", 65535)],
)
def test_joining_undoes_splitting(text, host, port):
    assert split_host_port(text) == (host, port)
    assert join_host_port(host, port) == text


@pytest.mark.parametrize("text", ["", "node", "node:", ":80", "node:65536", "node:-1", "node:80/v1"])
def test_other_text_is_refused(text):
    with pytest.raises(UsageError, match="HOST:PORT"):
        split_host_port(text)
