import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvferry.errors import UsageError
from kvferry.models.resolve import load_geometry
from tests.models.configs import PLAIN

FP8 = json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}})
COMMIT = "0" * 40


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN))
    return tmp_path


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """some/model in the cache of a hub client that is offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    root = tmp_path / "models--some--model"
    for name in ("refs", f"snapshots/{COMMIT}", f".no_exist/{COMMIT}"):
        (root / name).mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    (root / "snapshots" / COMMIT / "config.json").write_text(json.dumps(PLAIN))
    return root


@pytest.mark.parametrize("name", ["", "config.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_quantisation_file_beside_the_config_is_read(folder, name, encoding):
    (folder / "hf_quant_config.json").write_text(FP8, encoding)
    assert load_geometry(str(folder / name)).kv_dtype == "fp8"


def test_a_broken_quantisation_file_is_named(folder):
    (folder / "hf_quant_config.json").write_text(FP8[:-1])
    with pytest.raises(UsageError, match=r"cannot read the hf_quant_config\.json"):
        load_geometry(str(folder))


def test_a_hub_ids_quantisation_file_is_read(repository):
    (repository / "snapshots" / COMMIT / "hf_quant_config.json").write_text(FP8)
    assert load_geometry("some/model").kv_dtype == "fp8"


class Mirror(BaseHTTPRequestHandler):
    """Serves one config.json. For another file it gives the status that is the model's name, and no hub headers."""

    def do_HEAD(self):
        if not self.path.endswith("/config.json"):
            self.send_error(int(self.path.split("/")[2]))
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", "plain")
        self.send_header("Content-Length", str(len(json.dumps(PLAIN))))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(json.dumps(PLAIN).encode())


@pytest.mark.parametrize(("status", "num_warnings"), [(404, 0), (403, 1)])
def test_only_a_404_from_a_mirror_shows_that_the_file_is_absent(status, num_warnings, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        notices = load_geometry(f"some/{status}").notices
        server.shutdown()
    assert len(notices) == num_warnings


def test_a_hub_that_does_not_answer_is_warned_of_unless_the_file_is_known_to_be_absent(repository):
    assert "did not say whether some/model has an hf_quant_config.json" in load_geometry("some/model").notices[0]
    (repository / ".no_exist" / COMMIT / "hf_quant_config.json").touch()
    assert load_geometry("some/model").notices == ()
