"""UCX gets its settings, and the process keeps its environment and its signals."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry.backends.ucx import environment
from tests.backends.support import fabrics, needs_nixl, needs_ucx

MEET = """
import os
import kvferry.backends.shm
from tests.transfer.rig import Rank, move

kvferry.backends.shm.machine = lambda: os.urandom(8)

def meet(backend):
    return move(Rank(backend), Rank(backend)).stats.backend
"""


def in_a_new_process(script, stream="stdout", **variables):
    """UCX is loaded only once a process. Gives what the script printed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "NIXL_"))} | variables
    command = [sys.executable, "-c", MEET + script]
    ended = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return getattr(ended, stream)


@pytest.mark.parametrize(
    ("backend", "taken"), [pytest.param("auto", "nixl", marks=needs_nixl), pytest.param("ucx", "ucx", marks=needs_ucx)]
)
def test_the_environment_is_never_written_not_even_briefly(backend, taken):
    script = f"""
import sys
from tests.backends.hosts import c_environment
before, written = c_environment(), []
sys.addaudithook(lambda event, arguments: event in ("os.putenv", "os.unsetenv") and written.append(arguments))
print(meet({backend!r}), written, c_environment() == before)
"""
    assert in_a_new_process(script) == f"{taken} [] True\n"


@needs_nixl
def test_a_variable_that_is_set_while_auto_meets_nixl_survives():
    script = """
from kvferry.backends.nixl import agent
package = agent.package

def set_and_import():
    os.environ.setdefault("UCX_TLS", "all")
    agent.package = package
    return package()

agent.package = set_and_import
print(meet("auto"), os.environ["UCX_TLS"])
"""
    assert in_a_new_process(script) == "nixl all\n"


@fabrics
def test_sighup_still_reaches_the_processs_own_handler(backend):
    script = f"""
import signal
signal.signal(signal.SIGHUP, lambda *_: print("handled"))
meet({backend!r})
signal.raise_signal(signal.SIGHUP)
"""
    assert in_a_new_process(script) == "handled\n"


@needs_nixl
@pytest.mark.parametrize(("devices", "loaded"), [([], False), (["mlx5_0"], True)])
def test_the_verbs_module_is_loaded_only_where_there_is_rdma(devices, loaded):
    script = f"""
from kvferry.backends.ucx import environment, introspect
environment.rdma_devices = lambda: {devices}
meet("nixl")
print(any(file.name.startswith("libuct_ib.") for file in introspect.mapped_files()), flush=True)
os._exit(0)
"""
    assert in_a_new_process(script).endswith(f"{loaded}\n")


@needs_nixl
def test_an_option_of_one_transport_reaches_it_under_the_name_of_its_variable():
    """As CUDA_IPC_ENABLE_GET_ZCOPY has to."""
    script = """
from functools import partial
from kvferry.backends.nixl import agent
agent.context_options = partial(agent.context_options, TCP_TX_SEG_SIZE="16k")
agent.Agent("UCX", True, None).close()
"""
    assert "apply UCT configuration TCP_TX_SEG_SIZE=16k" in in_a_new_process(script, UCX_LOG_LEVEL="debug")


@needs_ucx
def test_ucx_starts_without_a_transport_that_kvferry_has_an_option_for():
    assert in_a_new_process("print(meet('ucx'))", UCX_MODULES="^ib,cma").endswith("ucx\n")


@fabrics
def test_a_table_that_ucx_makes_while_it_is_being_asked_is_not_printed(backend):
    """The level is raised as for that question, but for as long as a whole first contact takes."""
    script = f"""
import ctypes
from kvferry.backends.ucx.environment import copies
Rank({backend!r})
for file in copies():
    ctypes.CDLL(file).ucs_global_opts_set_value(b"LOG_LEVEL", b"debug")
print(meet({backend!r}))
"""
    assert in_a_new_process(script) == f"{backend}\n"


@needs_nixl
@pytest.mark.parametrize(
    ("variable", "stream", "said"),
    [("UCX_LOG_LEVEL", "stdout", "UCX  WARN"), ("NIXL_LOG_LEVEL", "stderr", "createBackend")],
)
def test_a_user_who_sets_a_log_level_gets_that_log(variable, stream, said):
    script = """
import contextlib
with contextlib.suppress(kvferry.BackendError):
    Rank("nixl")
"""
    assert said in in_a_new_process(script, stream, UCX_NET_DEVICES="absent0", **{variable: "WARN"})


@fabrics
def test_what_ucx_says_of_a_users_setting_is_one_warning_of_kvferry(backend):
    said = in_a_new_process(f"Rank({backend!r})", "stderr", UCX_NET_DEVICES="lo,absent0")
    assert re.fullmatch(r"UCX: network device 'absent0' is not available.*\n", said)


def test_the_users_variables_win(monkeypatch):
    for name in ("UCX_NET_DEVICES", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UCX_TCP_CONN_NB", "n")
    monkeypatch.setenv("UCX_TCP_SYN_CNT", "6")
    assert environment.context_options(False, None) == {}
    assert environment.context_options(True, 0) == {"NET_DEVICES": "lo", "CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1")
    assert environment.context_options(True, None) == {}
