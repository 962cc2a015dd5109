"""The driver against the installed CUDA packages."""

import tomllib
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.native.cuda import packages

CUDA_12 = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93", "nixl-cu12": "1.5.1", "ucxx-cu12": "0.52.0"}
CUDA_13 = {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88", "nixl-cu13": "1.5.1", "ucxx-cu13": "0.52.0"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(driver, installed, torch_cuda=None):
        def version(name):
            if name not in installed:
                raise PackageNotFoundError(name)
            return installed[name]

        (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\ncuda: Optional[str] = {torch_cuda!r}")
        torch = SimpleNamespace(locate_file=lambda _: tmp_path / "version.py")
        monkeypatch.setattr(packages, "driver_version", lambda: driver)
        monkeypatch.setattr(packages, "version", version)
        monkeypatch.setattr(packages, "distribution", lambda _: torch)

    return set_up


@pytest.mark.parametrize(
    ("driver", "installed", "torch_cuda"),
    [
        ((12, 2), CUDA_12, "12.8"),
        ((13, 0), CUDA_12, "13.0"),
        ((13, 0), CUDA_13, "12.8"),
        ((12, 8), CUDA_12 | {"nixl-cu13": "1.5.1", "nvidia-cuda-nvrtc": "13.0.88"}, None),
        ((12, 8), {}, None),
        (None, CUDA_13, "13.0"),
    ],
)
def test_what_works_is_no_mismatch(machine, driver, installed, torch_cuda):
    machine(driver, installed, torch_cuda)
    assert packages.mismatches() == {}


def test_each_package_that_is_too_new_comes_with_its_cure(machine):
    machine((12, 8), CUDA_13, "13.0")
    cause = "is for CUDA 13, but the driver supports only 12.8"
    assert packages.mismatches() == {
        "cuda-bindings": f"{cause}: pip install 'kvferry[cuda12]'",
        "NVRTC": f"{cause}: pip install 'kvferry[cuda12]'",
        "nixl": f"{cause}: pip install 'kvferry[nixl]'",
        "ucxx": f"{cause}: pip uninstall ucxx-cu13, then pip install 'kvferry[ucx-cuda12]'",
        "torch": f"{cause}: install a build of torch for CUDA 12",
    }


def test_no_extra_cures_a_driver_older_than_cuda_12(machine):
    machine((11, 8), CUDA_12)
    assert packages.mismatches()["cuda-bindings"].endswith("only 11.8: upgrade the driver")


def test_nvrtc_must_match_the_bindings(machine):
    machine((13, 0), CUDA_13 | {"cuda-bindings": "12.9.4"})
    cause = "is for CUDA 13, but cuda-bindings loads that of CUDA 12"
    assert packages.mismatches() == {"NVRTC": f"{cause}: pip install 'kvferry[cuda13]'"}


@pytest.mark.parametrize("driver", [None, (11, 8), (12, 0), (13, 5), (14, 0)])
@pytest.mark.parametrize("extra", ["cuda", "nixl", "ucx"])
def test_every_extra_that_is_advised_exists(machine, driver, extra):
    machine(driver, {})
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert packages.install_command(extra) in [f"pip install 'kvferry[{name}]'" for name in extras]


@pytest.mark.parametrize(
    ("installed", "message"),
    [(CUDA_13, r"^cuda-bindings is for CUDA 13, .*kvferry\[cuda12\].*\(no luck\)$"), (CUDA_12, "^no luck$")],
)
def test_a_transceiver_that_cannot_set_its_gpu_up_names_any_mismatch(machine, monkeypatch, installed, message):
    def fail(ordinal):
        raise kf.BackendError("no luck")

    machine((12, 8), installed)
    monkeypatch.setattr("kvferry.native.cuda.kernel.device", fail)
    table = kf.PageTable([])
    table.device = 0
    with pytest.raises(kf.BackendError, match=message):
        kf.Transceiver(table, model="m")


def test_a_mismatch_that_lets_the_gpu_be_set_up_is_a_warning(machine, caplog):
    machine((12, 8), CUDA_12)
    with packages.reporting_mismatches():
        pass
    machine((12, 8), {"ucxx-cu13": "0.52.0"})
    with packages.reporting_mismatches():
        pass
    assert [message.partition(",")[0] for message in caplog.messages] == ["ucxx is for CUDA 13"]
