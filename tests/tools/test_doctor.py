import pytest

from kvferry.cli.commands.doctor import command
from kvferry.native.cuda import packages
from kvferry.tools import doctor


def test_rdma_ports_are_listed_with_their_state(tmp_path, monkeypatch):
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    for name, text in {"link_layer": "InfiniBand", "state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}.items():
        (port / name).write_text(f"{text}\n")
    monkeypatch.setattr(doctor, "rdma_devices", lambda: [tmp_path / "mlx5_0"])
    assert doctor.rdma() == {"mlx5_0:1": "InfiniBand, 4: ACTIVE, 400 Gb/sec (4X NDR)"}


@pytest.mark.parametrize(("driver", "ucx"), [(None, "ucx"), ((12, 8), "ucx-cuda12")])
def test_an_absent_backend_comes_with_its_fix_and_is_no_failure(monkeypatch, driver, ucx):
    monkeypatch.setattr(packages, "driver_version", lambda: driver)
    monkeypatch.setattr(doctor, "names", lambda: ["nixl", "ucx"])
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    monkeypatch.setattr(doctor, "num_gpus", lambda: 0)
    assert [(check.status, check.detail) for check in doctor.check_backends()] == [
        ("absent", "pip install 'kvferry[nixl]'"),
        ("absent", f"pip install 'kvferry[{ucx}]'"),
        ("absent", "there is no GPU"),
    ]


def test_a_gpu_without_the_cuda_bindings_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(packages, "driver_version", lambda: (12, 8))
    monkeypatch.setattr(doctor, "names", lambda: ["cuda_ipc"])
    monkeypatch.setattr(doctor, "num_gpus", lambda: 1)
    monkeypatch.setattr(doctor, "libraries", dict)
    (check,) = doctor.check_backends()
    assert (check.status, check.detail) == ("absent", "pip install 'kvferry[cuda12]'")


def test_packages_that_are_too_new_for_the_driver_are_listed_beside_it(monkeypatch, capsys):
    for module in (doctor, packages):
        monkeypatch.setattr(module, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(packages, "version", lambda _: "13.0.1")
    monkeypatch.setattr(doctor, "names", list)
    command()
    report = " ".join(capsys.readouterr().out.split())
    assert "driver CUDA 12.4 cuda-bindings is for CUDA 13, but the driver supports only 12.4: pip install" in report


def test_the_text_report_says_what_was_verified_and_by_which_transport(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "names", lambda: ["shm"])
    command()
    assert "shm         host ok: 16 MiB verified, by shared memory" in capsys.readouterr().out
