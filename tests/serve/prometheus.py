"""A real Prometheus with the shipped alert rules, and the queries of those and of the shipped dashboard."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.engines.vllm.servers import free_port
from tests.serve.service import eventually, fetch, running

FOLDER = Path(__file__).parents[2] / "examples/monitoring"
ALERTS = FOLDER / "alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool on PATH"
)


def queries():
    """Those of the panels, as Grafana would fill them in, and what each alert compares with its threshold."""
    panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        yield target["expr"].replace("$job", ".*").replace("$instance", ".*").replace("$__rate_interval", "5m")
    for rule in RULES:
        yield rule["expr"].strip().rpartition("\n")[0]


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def query(self, expression):
        status, text = fetch(f"{self._url}/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, text
        return [sample for sample in json.loads(text)["data"]["result"] if sample["value"][1] != "NaN"]

    def has_scraped(self, num_targets):
        with suppress(OSError):
            return fetch(f"{self._url}/-/ready")[0] == 200 and len(self.query("up == 1")) == num_targets

    def unanswered(self):
        return [expression for expression in queries() if not self.query(expression)]

    def alerts(self):
        """Those whose condition holds, whether or not it has held for long enough."""
        return {sample["metric"]["alertname"] for sample in self.query("ALERTS")}


@contextmanager
def scraping(folder, service):
    """The front end and each of its workers."""
    targets = [service.url.removeprefix("http://"), *(worker["url"] for worker in service.workers())]
    job = {"job_name": "kvferry", "static_configs": [{"targets": targets}]}
    if service.key:
        job["authorization"] = {"credentials": service.key}
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = folder / "prometheus.yaml"
    config.write_text(yaml.safe_dump({"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    port = free_port()
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
    with running(["prometheus", *flags], stderr=subprocess.DEVNULL):
        prometheus = Prometheus(port)
        eventually(lambda: prometheus.has_scraped(len(targets)), 60)
        yield prometheus
