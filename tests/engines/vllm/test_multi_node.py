"""A prefill server whose two pipeline stages are on two nodes, under Ray and under vLLM's `--nnodes`."""

import re
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import (
    FLAGS,
    MARKS,
    PLUGIN_PATH,
    TIMEOUT_S,
    TinyModel,
    python_with,
    random_prompt,
    transfers,
)
from tests.engines.vllm.network import make_nodes
from tests.engines.vllm.servers import CPU, Server, Service, ferry, running, wait_for
from tests.engines.vllm.test_smollm import WARM_UP

pytestmark = MARKS

PP2 = f"{FLAGS} --pipeline-parallel-size=2 {WARM_UP}"
RAY = f"{PP2} --distributed-executor-backend=ray"
RAY_PORT = 6379
KEY = {"KVFERRY_KEY": "the key of this test"}
AUTO = ferry("kv_producer", host="auto", timeout_s=TIMEOUT_S)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two nodes with no key file. The test and a decode server are on the first."""
    folder = tmp_path_factory.mktemp("nodes")
    model = TinyModel(folder)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).delenv("KVFERRY_KEY", raising=False)
        nodes = make_nodes(stack, 2)
        stack.enter_context(nodes[0].entered())
        site = SimpleNamespace(folder=folder, model=model, nodes=nodes)
        decode = ferry("kv_consumer", host="auto"), FLAGS, setup(site, nodes[0], KEY)
        [site.decode] = stack.enter_context(running(folder, model.path, decode=decode))
        yield site


def setup(site, node, variables):
    home = {"XDG_CONFIG_HOME": str(site.folder / node.address)}
    return replace(CPU, environment=CPU.environment | node.environment | home | variables)


def check_prefill(site, prefill):
    loads = transfers(site.decode, "receive", "done")
    for seed in range(3):
        prompt = random_prompt(seed)
        site.model.check(prompt, site.decode.complete(prompt, prefill.prefill(prompt)))
    assert transfers(site.decode, "receive", "done") - loads == 3
    prefill.wait_for_every_block()


def test_a_server_started_on_each_node_needs_only_nixl_connectors_settings(site):
    """Both commands have the first node's side channel, which only NixlConnector's scheduler would listen on."""
    first, second = site.nodes
    connector = ferry("kv_producer", timeout_s=TIMEOUT_S) | {"kv_connector": "NixlConnector"}
    flags = f"{PP2} --nnodes=2 --master-addr={first.address}"
    variables = KEY | {"VLLM_NIXL_SIDE_CHANNEL_HOST": first.address}
    with ExitStack() as stack:
        with second.entered():
            arguments = connector, f"{flags} --node-rank=1 --headless", setup(site, second, variables)
            headless = Server(site.folder / "headless.log", site.model.path, *arguments)
        stack.callback(headless.stop)
        head = connector, flags, setup(site, first, variables)
        [prefill] = stack.enter_context(running(site.folder, site.model.path, head=head))
        check_prefill(site, prefill)
        assert f"kvferry rank 1 is at kvferry://{second.address}:" in headless.log.read_text()


def has_started(ray):
    text = ray.log.read_text()
    assert ray.process.poll() is None, text
    return "Ray runtime started" in text


@pytest.fixture(scope="module")
def ray_server(site):
    """Starts a server on a Ray cluster of both nodes. Ray itself was started without the key."""
    python = python_with("ray", "ray")
    plugin = site.folder / "plugin" / "ray_on_cpu-1.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: ray_on_cpu\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nray=ray_on_cpu:platform\n")
    head = f"{site.nodes[0].address}:{RAY_PORT}"
    common = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_ADDRESS": head}
    common |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    common["VLLM_TARGET_DEVICE"] = ""  # with `cpu`, vLLM looks for no plug-in
    common["PYTHONPATH"] = f"{PLUGIN_PATH}:{plugin.parent}"

    def start_ray(node, *flags):
        command = [python, "-m", "ray_on_cpu", "start", "--block"]
        command += [f"--node-ip-address={node.address}"]
        command += ["--num-cpus=0", "--num-gpus=1", f"--object-store-memory={100 << 20}", *flags]
        environment = setup(site, node, common | {"PYTHONUNBUFFERED": "1"}).environment
        with node.entered():
            ray = Service(command, RAY_PORT, site.folder / f"ray-{node.address}.log", environment)
        stack.callback(ray.stop)
        wait_for(lambda: has_started(ray), 240, "Ray to start")

    @contextmanager
    def server(name, connector, variables):
        arguments = connector, RAY, setup(site, site.nodes[0], common | KEY | variables)
        with running(site.folder, site.model.path, **{name: arguments}) as [prefill]:
            yield prefill

    with ExitStack() as stack:
        short_path = stack.enter_context(tempfile.TemporaryDirectory())  # Ray's Unix sockets are below it
        start_ray(
            site.nodes[0], "--head", f"--port={RAY_PORT}", "--include-dashboard=false", f"--temp-dir={short_path}"
        )
        start_ray(site.nodes[1], f"--address={head}")
        yield server


def test_under_ray_each_worker_finds_its_own_address(site, ray_server):
    with ray_server("auto", AUTO, {}) as prefill:
        check_prefill(site, prefill)
        hosts = re.findall(r"kvferry rank \d is at kvferry://([\d.]+):", prefill.log.read_text())
        assert set(hosts) == {node.address for node in site.nodes}


def test_under_ray_loopback_is_refused(ray_server):
    refused = pytest.raises(RuntimeError, match=r'on several nodes.*"host": "auto"')
    with refused, ray_server("loopback", ferry("kv_producer"), {}):
        pass


def test_a_key_that_ray_did_not_copy_is_an_error(site, ray_server):
    """vLLM's older executor copies only the variables that it lists."""
    refused = pytest.raises(RuntimeError, match="VLLM_RAY_EXTRA_ENV_VARS_TO_COPY=KVFERRY_KEY")
    with refused, ray_server("keyless", AUTO, {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0"}):
        pass
    assert not list(site.folder.glob("*/kvferry/key"))
