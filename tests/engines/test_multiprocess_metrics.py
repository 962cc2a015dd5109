"""Read back by prometheus_client's own collector, as an engine's /metrics does."""

import shutil
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

import kvferry as kf
from kvferry.engines import multiprocess_metrics
from kvferry.transfer.metrics import Metric


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocess_metrics, "_INTERVAL_S", 0.01)
    with ExitStack() as stack:
        yield lambda collect, **labels: stack.enter_context(
            closing(multiprocess_metrics.MetricFiles(tmp_path, collect, labels))
        )


def scrape(folder):
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(folder))
    return generate_latest(registry).decode()


def families(text):
    """Those with samples."""
    return {
        (family.name, family.type, family.documentation): {
            (sample.name, frozenset(sample.labels.items())): sample.value for sample in family.samples
        }
        for family in text_string_to_metric_families(text)
        if family.samples
    }


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rank():
    pool = np.zeros((4, 1, 8), np.uint8)
    table = kf.PageTable([kf.LayerGroup("full", [kf.Buffer(pool, "block token dim", 0, "latent")])])
    return kf.Transceiver(table, model="m")


def test_the_page_has_what_the_library_gives(tmp_path, publish):
    with rank() as sender, rank() as receiver:
        request = {"blocks": {"full": [0]}, "tokens": 1}
        for id in "ab":
            sent = sender.send(id, **request)
            receiver.receive(id, source=sender.address, **request).wait()
            sent.wait()
        publish(sender._collect_metrics).close()
        found = families(scrape(tmp_path))
        assert found == families(sender.metrics())
    assert {kind for _, kind, _ in found} >= {"counter", "gauge", "histogram"}


def test_a_series_that_the_library_drops_leaves_the_page(tmp_path, publish):
    samples = [("moved_total", {"rank": "0", "peer": "old"}, 1)]
    publish(lambda: [Metric("moved_total", "counter", "Bytes", samples.copy())], rank="3")
    assert 'moved_total{peer="old",rank="3"} 1.0' in scrape(tmp_path)
    samples[0] = ("moved_total", {"rank": "0", "peer": "new"}, 2)
    wait_for(lambda: 'moved_total{peer="new",rank="3"} 2.0' in scrape(tmp_path))
    assert "old" not in scrape(tmp_path)


def test_a_lost_folder_is_warned_of_once_and_filled_again(tmp_path, publish, caplog):
    shutil.rmtree(tmp_path)
    calls = []
    publish(lambda: calls.append(1) or [Metric("held", "gauge", "Blocks", [("held", {}, 5)])])
    wait_for(lambda: len(calls) > 3)
    tmp_path.mkdir()
    wait_for(lambda: "held 5.0" in scrape(tmp_path))
    assert caplog.text.count("cannot be written") == 1
