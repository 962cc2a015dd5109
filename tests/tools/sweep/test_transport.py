import pytest

from kvferry.backends.ucx.tables import read_tables
from kvferry.tools.sweep.cell import Cell, Sample
from kvferry.tools.sweep.plan import EnvironmentSet
from kvferry.tools.sweep.report.transport import UcxLog, transport_and_flags
from tests.tools.sweep.support import SHARED

HOST_READ = "remote memory read by ucp_get*(multi) into host memory from host"
CUDA_READ = "remote memory read by ucp_get*(multi) into cuda/GPU1 from cuda/dev[0]"
HOST_WRITE = "remote memory write by ucp_put* from host memory to host"


def table(operation, *rows, endpoint="agent inter-node", pid=7, one_line=False):
    title = (
        [f"{endpoint} cfg#2 | {operation}"]
        if one_line
        else [f"{endpoint} cfg#2", operation, "Range | Description | Config"]
    )
    return "".join(f"[1780000000.000110] [node0:{pid} :0]   | {line} |\n" for line in [*title, *rows])


def names(log, memory="host", nbytes=2**24):
    cell = Cell(EnvironmentSet("a"), "nixl", 1, "PASS", samples=(Sample(0, 0, nbytes, 1),), used="nixl", memory=memory)
    transport, _ = transport_and_flags(cell, [UcxLog(read_tables(log), [])])
    return transport.split(",") if transport else []


@pytest.mark.parametrize(("name", "expected"), [("ucx_proto_sample.log", "cma"), ("ucx_proto_sample_tcp.log", "tcp")])
def test_real_logs_give_their_transport(name, expected):
    path = SHARED / "data/ucx-logs" / name
    if not path.exists():
        pytest.skip("the real UCX logs are not beside this checkout")
    assert names(path.read_text()) == [expected]


@pytest.mark.parametrize("one_line", [False, True])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("0..inf | zero-copy | cuda_ipc/cuda", ["cuda_ipc"]),
        ("0..inf | software emulation | tcp/eth0", ["tcp(sw-emul)"]),
        ("0..inf | (?) software emulation | srd/rdmap1s0:1", ["srd(sw-emul)"]),
        (
            "0..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on dc_mlx5/mlx5_1:1/path1",
            ["dc_mlx5", "rc_mlx5"],
        ),
        ("0..inf | zero-copy | rc_mlx5/ibp3:1 50% on path0 and 50% on path1", ["rc_mlx5"]),
        ("0..inf | cuda_copy, frag host/x, read from remote | rc_verbs/ib0/path0", ["rc_verbs"]),
        ("12 | 0..inf | zero-copy | cuda_ipc/cuda", ["cuda_ipc"]),
        ("0 | 0..inf | zero-copy | cuda_ipc/cuda", []),
    ],
)
def test_every_form_of_row_gives_its_transports(row, expected, one_line):
    assert names(table(CUDA_READ, row, one_line=one_line), "cuda") == expected


def test_the_size_picks_the_row():
    log = table(
        HOST_READ, "0 | no data fetch | ", "1..2K | software emulation | tcp/eth0", "2049..inf | zero-copy | cma/m"
    )
    assert names(log, nbytes=2048) == ["tcp(sw-emul)"]
    assert names(log, nbytes=2049) == ["cma"]


def test_only_the_payloads_table_counts():
    noise = (
        table("active message by ucp_am_send* from cuda/GPU0", "0..inf | zero-copy | tcp/eth0")
        + table("fetching atomic by ucp_atomic_op* from host memory", "0..inf | software emulation | tcp/eth0")
        + table(CUDA_READ, "0..inf | zero-copy | cuda_copy/cuda", endpoint="agent self")
    )
    assert names(noise, "cuda") == names(noise) == []
    host = (
        noise + table(HOST_WRITE, "0..inf | short | sysv/memory") + table(HOST_READ, "0..inf | zero-copy | cma/memory")
    )
    both = host + table(CUDA_READ, "0..inf | zero-copy | rc_mlx5/mlx5_0:1")
    assert names(both) == ["cma"]
    assert names(both, "cuda") == ["rc_mlx5"]
    assert names(host, "cuda") == ["cma"], "a GPU pool staged through host memory"


def test_interleaved_or_cut_logs_never_give_a_wrong_transport():
    first = table(HOST_READ, "0..inf | zero-copy | cma/memory", pid=1)
    second = table("active message by ucp_am_send* from host memory", "0..inf | short | tcp/lo", pid=2)
    log = "".join(f"{a}\nINFO a | b\n{b}\n" for a, b in zip(first.splitlines(), second.splitlines(), strict=True))
    assert names(log) == ["cma"]
    assert {tuple(names(log[:cut])) for cut in range(len(log))} == {(), ("cma",)}


def test_ucxx_is_judged_by_its_plain_tagged_messages():
    rows = "0..8191 | eager short | tcp/lo", "8K..inf | (?) rendezvous zero-copy read from remote | cma/memory"
    log = table("tagged message by ucp_tag_send* from host memory", *rows, one_line=True)
    log += table("tagged message by ucp_tag_send*(fast-completion) from host memory", "0..inf | eager | tcp/lo")
    log += table("tagged message by ucp_tag_send* from cuda/GPU0", "0..inf | rendezvous | cuda_ipc/cuda")
    assert names(log) == ["cma"]
    assert names(log, nbytes=100) == ["tcp"]
    assert names(log, "cuda") == ["cuda_ipc"]
