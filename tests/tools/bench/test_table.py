"""Figures that a host cannot measure, and text that is too long. test_bench.py has the table of real runs."""

from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.table import Table

ON_A_GPU = {
    "gb_s": 1411.2,
    "ceiling_gb_s": 1485.0,
    "ceiling": "device-copy",
    "mib": 4096.0,
    "fragment_bytes": 256.0,
    "via": "cuda_ipc/CUDA IPC",
}


def printed(row, *figures):
    lines = []
    table = Table(lines.append)
    table.begin_row(row, "cuda_ipc")
    for figure in figures:
        table.add(figure)
    return "\n".join(lines).strip().splitlines()


def test_a_rate_comes_first_and_every_number_has_its_unit():
    assert printed("bandwidth", Figure("tp8-tp1-nhd, back to back", 95.03, "%", detail=ON_A_GPU)) == [
        "bandwidth (cuda_ipc)",
        "  via cuda_ipc/CUDA IPC; the ceiling is device-copy",
        "        rate  case                       of ceiling       ceiling        size    fragment",
        "  1,411 GB/s  tp8-tp1-nhd, back to back       95 %     1,485 GB/s   4,096 MiB       256 B",
    ]


def test_a_heading_is_repeated_only_when_it_changes():
    direct = Figure("same", 95, "%", detail=ON_A_GPU)
    staged = Figure("mla", 40, "%", detail=ON_A_GPU | {"via": "cuda_ipc/CUDA IPC, staged"})
    lines = printed("bandwidth", direct, direct, staged)
    assert [number for number, line in enumerate(lines) if line.startswith("  via")] == [1, 5]


def test_a_bound_is_not_printed():
    detail = {"alone_ms": 2.9, "together_ms": 3.92}
    _, line = printed("matmul", Figure("transfer slowdown, default SM cap", 1.35, "x", at_most=1.1, detail=detail))
    assert " ".join(line.split()) == "1.35 x transfer slowdown, default SM cap alone 2.9 ms, together 3.92 ms"


def test_long_text_is_wrapped_and_kept_whole():
    devices = ",".join(f"rc_mlx5/mlx5_{number}:1" for number in range(8))
    lines = printed("bandwidth", Figure("same", 95, "%", detail=ON_A_GPU | {"via": devices}))
    assert max(map(len, lines)) <= 100
    assert devices in "".join(line.strip() for line in lines)
