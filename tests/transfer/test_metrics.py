"""The text that `render` writes, as Prometheus's own parser reads it."""

from prometheus_client.parser import text_string_to_metric_families

from kvferry.transfer.metrics import Metric, render


def gauge(name, labels, value):
    metric = Metric(name, "gauge", "A test")
    metric.add(labels, value)
    return metric


def parsed(*metrics):
    families = text_string_to_metric_families(render(metrics))
    return [(family.name, [(sample.labels, sample.value) for sample in family.samples]) for family in families]


def test_the_samples_of_several_ranks_stand_under_one_heading():
    first, second = {"rank": "0"}, {"rank": "1"}
    found = parsed(gauge("a", first, 1), gauge("b", {}, 2), gauge("a", second, 3))
    assert found == [("a", [(first, 1), (second, 3)]), ("b", [({}, 2)])]


def test_a_label_may_hold_quotes_backslashes_and_line_breaks():
    labels = {"url": 'a"b\\c\nd'}
    assert parsed(gauge("a", labels, 1)) == [("a", [(labels, 1)])]
