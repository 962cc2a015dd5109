"""The shipped dashboard and alert rules."""

import subprocess
import time
from pathlib import Path

import pytest
import yaml

from tests.serve.in_process import serve_in_process
from tests.serve.prometheus import ALERTS, RULES, needs_prometheus, scraping
from tests.serve.service import eventually, fetch, write

pytestmark = [pytest.mark.slow, needs_prometheus]

TRANSFERS = 'kvferry_transfers_total{{kind="receive",status="{}",error="{}"}}'
HEALTHY = {
    TRANSFERS.format("done", ""): "0+100x30",
    TRANSFERS.format("failed", "PeerCancelledError"): "0+50x30",
    TRANSFERS.format("failed", "PeerLostError"): "0x30",
    TRANSFERS.format("failed", "ChecksumError"): "0x30",
    'kvferry_slow_transfers_total{kind="receive"}': "0+1x30",
    "kvferry_oldest_offer_seconds": "2x30",
    'kvferry_serve_worker_healthy{role="context",url="a"}': "1x30",
    'kvferry_serve_worker_healthy{role="generation",url="b"}': "1x30",
    'kvferry_serve_worker_healthy{role="generation",url="c"}': "1x30",
    'kvferry_serve_requests_total{outcome="answered"}': "0+100x30",
    'kvferry_serve_requests_total{outcome="failed"}': "0x30",
}
FAULTS = [
    ({}, []),
    ({TRANSFERS.format("failed", "PeerLostError"): "0+5x30"}, ["TransfersFail"]),
    ({TRANSFERS.format("failed", "ChecksumError"): "0x20 1x9"}, ["WrongBytes"]),
    ({"kvferry_oldest_offer_seconds": "50x30"}, ["OffersWait"]),
    ({'kvferry_slow_transfers_total{kind="receive"}': "0+20x30"}, ["TransfersAreSlow"]),
    ({'kvferry_serve_worker_healthy{role="generation",url="b"}': "0x30"}, ["WorkerIsOut"]),
    ({'kvferry_serve_worker_healthy{role="context",url="a"}': "1x25 0x4"}, ["NoWorker"]),
    ({'kvferry_serve_requests_total{outcome="failed"}': "0+5x30"}, ["RequestsFail"]),
]


def test_each_alert_fires_for_its_own_fault_alone(tmp_path):
    assert {f"KVFerry{name}" for _, names in FAULTS for name in names} == {rule["alert"] for rule in RULES}
    tests = []
    for fault, names in FAULTS:
        series = [{"series": name, "values": values} for name, values in (HEALTHY | fault).items()]
        firing = [{"labels": f'{{alertname="KVFerry{name}"}}', "value": 1} for name in names]
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]})
    path = tmp_path / "tests.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", path], check=True)


def test_every_query_finds_data_in_a_prometheus_that_scrapes_a_real_pair(llama, tmp_path):
    def scenario(service):
        with scraping(tmp_path, service) as prometheus:
            for _ in range(6):
                service.complete("Watched", 4)
                time.sleep(0.5)
            assert not prometheus.alerts()
            unclaimed = {"prompt": [1, 2, 3], "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            assert "failed" in fetch(f"http://{service.workers('context')[0]['url']}/v1/completions", unclaimed)[1]
            eventually(lambda: prometheus.alerts() == {"KVFerryTransfersFail"})
            assert prometheus.unanswered() == []
            assert prometheus.query("max_over_time(kvferry_offer_blocks[5m]) == 1")

    side = {"cache_transceiver_config": {"kv_transfer_timeout_ms": 2500}}
    path = Path(write(tmp_path, {"context_servers": side, "generation_servers": side}))
    serve_in_process(path, llama.folder, scenario)
