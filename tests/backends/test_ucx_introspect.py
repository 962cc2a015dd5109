import pytest

from kvferry.backends.ucx.introspect import transport_in_lanes, transport_in_tables

ENDPOINT = """
#   lane[0]:  1:tcp/eth0.0 md[1]          -> md[1]/tcp/sysdev[255] am keepalive wireup
#   lane[1]:  4:cma/memory.0 md[4]        -> md[4]/cma/sysdev[255] rma_bw#0
#   lane[2]:  6:cuda_ipc/cuda.0 md[6]     -> md[6]/cuda_ipc/sysdev[255] rma_bw#1
# | w inter-node cfg#1 | active message by ucp_am_send* from host memory |
# |             0..inf | short | tcp/eth0 |
"""
WORKER = """
# | w inter-node cfg#1 | rendezvous data fetch into host memory from host |
# |             1..inf | zero-copy read from remote | cma/memory |
# | w inter-node cfg#12                                              |
# | remote memory read by ucp_get*(multi) into host memory from host |
# | 0..inf | zero-copy | tcp/eth1 |
# | w inter-node cfg#1                                       |
# | remote memory write by ucp_put* from host memory to host |
# | 0..inf | zero-copy | tcp/eth2 |
# | w inter-node cfg#1                                               |
# | remote memory read by ucp_get*(multi) into host memory from host |
# | Range   | Description | Config                                              |
# |   0..64 | copy-out    | tcp/eth0                                            |
# | 65..inf | zero-copy   | 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1 |
# | w inter-node cfg#1 | remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0] |
# |             0..inf | software emulation | tcp/eth0 |
"""


@pytest.mark.parametrize(
    ("worker", "on_gpu", "transport"),
    [
        (WORKER, False, "rc_mlx5/mlx5_0:1, rc_mlx5/mlx5_1:1"),
        (WORKER, True, "tcp/eth0 (software emulation)"),
        ("", False, ""),
    ],
)
def test_the_transport_is_that_of_large_reads_on_the_endpoint(worker, on_gpu, transport):
    assert transport_in_tables(ENDPOINT, worker, "ucp_get", on_gpu) == transport


@pytest.mark.parametrize(("on_gpu", "transport"), [(False, "cma/memory"), (True, "cuda_ipc/cuda")])
def test_without_a_table_the_transport_is_that_of_the_lanes_for_bulk(on_gpu, transport):
    assert transport_in_lanes(ENDPOINT, on_gpu) == transport
