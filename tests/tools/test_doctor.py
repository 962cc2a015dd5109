import pytest

from kvferry.tools import doctor
from tests.cli import kvferry


def test_rdma_ports_are_listed_with_their_state(tmp_path, monkeypatch):
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    for name, text in {"link_layer": "InfiniBand", "state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}.items():
        (port / name).write_text(f"{text}\n")
    monkeypatch.setattr(doctor, "rdma_devices", lambda: [tmp_path / "mlx5_0"])
    assert doctor.rdma() == {"mlx5_0:1": "InfiniBand, 4: ACTIVE, 400 Gb/sec (4X NDR)"}


def test_an_absent_backend_comes_with_its_fix_and_is_no_failure(monkeypatch):
    monkeypatch.setattr(doctor, "names", lambda: ["nixl", "ucx"])
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    assert [(trial.status, trial.detail) for trial in doctor.trials(0)] == [
        ("absent", "pip install 'kvferry[nixl]'"),
        ("absent", "pip install 'kvferry[ucx]'"),
        ("absent", "there is no GPU"),
    ]


@pytest.mark.slow
def test_the_report_for_people():
    ended = kvferry("doctor")
    assert ended.returncode == 0, ended.stderr
    assert "shm         host ok: 16 MiB verified, by shared memory" in ended.stdout
