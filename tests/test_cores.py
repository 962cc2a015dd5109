import os

import pytest

from kvferry import cores

V1, V2 = "4:memory:/pod\n2:cpu,cpuacct:/pod/box\n", "0::/pod/box\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/box/cpu.max": "400000 100000\n"}, 4),
        (V2, {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "250000 100000\n"}, 2),
        (V2, {"cpu.max": "50000 100000\n"}, 1),
        (V2, {"cpu.max": "max 100000\n"}, 64),
        (V2, {"cpu.max": "9900000 100000\n"}, 64),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 64),
        (None, {}, 64),
    ],
)
def test_a_cgroups_quota_limits_the_cores(monkeypatch, tmp_path, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cores.num_cores() == expected
