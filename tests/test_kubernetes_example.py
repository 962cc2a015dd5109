"""The example manifests fit the schema of Kubernetes, each other, and what kvferry reads. No cluster runs them."""

import copy
import json
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from kvferry import TransceiverConfig
from kvferry.cli.commands import doctor, serve
from kvferry.deployment.load import load_deployment
from kvferry.vllm_settings import read_extra_config

FILES = sorted((Path(__file__).parents[1] / "examples/kubernetes").iterdir())
DOCUMENTS = {
    f"{document['kind']}/{document['metadata']['name']}": document
    for path in FILES
    for document in yaml.safe_load_all(path.read_text())
}
KUBERNETES = "1.33"
ROLES = {"context": "prefill", "generation": "decode"}


@pytest.fixture
def schema():
    return pytest.importorskip("kubernetes_validate", reason="needs kubernetes-validate, of the `test` extra")


def pod_of(name, documents=DOCUMENTS):
    pod = documents[name]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def flags_of(container):
    return dict(word.split("=", 1) for word in container["args"] if "=" in word)


def parsed(module, words):
    """By a subcommand's own parser, which refuses a flag that it does not have."""
    app = typer.Typer()
    app.command()(module.command)
    return typer.main.get_command(app).make_context("kvferry", list(words)).params


def test_each_file_says_that_it_has_not_run():
    assert {path.name for path in FILES if "not been run on a cluster" not in path.read_text().split("\n")[0]} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_fits_the_schema(schema, name):
    assert schema.validate(DOCUMENTS[name], KUBERNETES, strict=True) == KUBERNETES


@pytest.mark.slow
def test_a_misspelt_field_is_caught(schema):
    documents = copy.deepcopy(DOCUMENTS)
    probe = pod_of("StatefulSet/prefill", documents)[1]["readinessProbe"]
    probe["timeoutSecond"] = probe.pop("timeoutSeconds")
    with pytest.raises(schema.ValidationError, match="'timeoutSecond' was unexpected"):
        schema.validate(documents["StatefulSet/prefill"], KUBERNETES, strict=True)


def test_the_front_end_is_given_every_worker(tmp_path):
    pod, container = pod_of("Deployment/front-end")
    options = parsed(serve, container["args"])
    assert options["attach"]
    assert options["drain_timeout"] < pod["terminationGracePeriodSeconds"]
    path = tmp_path / Path(options["config"]).name
    path.write_text(DOCUMENTS["ConfigMap/front-end"]["data"][path.name])
    lines = {role: pod_of(f"StatefulSet/{name}")[1] for role, name in ROLES.items()}
    deployment = load_deployment(path)
    assert deployment.notices == ()
    for role, name in ROLES.items():
        workers, port = DOCUMENTS[f"StatefulSet/{name}"]["spec"], flags_of(lines[role])["--port"]
        assert DOCUMENTS[f"Service/{workers['serviceName']}"]["spec"]["clusterIP"] == "None"
        urls = [f"{name}-{number}.{workers['serviceName']}:{port}" for number in range(workers["replicas"])]
        assert list(deployment.sides[role].servers.urls) == urls
        assert lines[role]["args"][0] == deployment.service.model


def test_the_workers_command_lines_are_read():
    containers = {role: pod_of(f"StatefulSet/{name}")[1] for role, name in ROLES.items()}
    lines = {role: shlex.join(container["command"] + container["args"]) for role, container in containers.items()}
    assert load_deployment(None, **lines).backend == "tcp"


@pytest.mark.parametrize("name", ROLES.values())
def test_a_workers_kv_port_is_probed_and_let_through(name):
    pod, container = pod_of(f"StatefulSet/{name}")
    flags = flags_of(container)
    extra = read_extra_config(json.loads(flags["--kv-transfer-config"])["kv_connector_extra_config"])
    config = TransceiverConfig(**extra.transceiver)
    probe = parsed(doctor, shlex.split(container["readinessProbe"]["exec"]["command"][-1])[3:])
    assert (probe["peer"], probe["backend"]) == (f"$KVFERRY_HOST:{config.port}", config.backend)
    [opened] = DOCUMENTS["NetworkPolicy/workers"]["spec"]["ingress"][0]["ports"]
    assert opened["port"] <= config.port <= opened["endPort"]
    assert config.timeout_s < int(flags["--shutdown-timeout"]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("name", ["StatefulSet/prefill", "StatefulSet/decode", "Deployment/front-end"])
def test_a_pod_follows_the_key_and_gets_no_variables_from_services(name):
    pod, container = pod_of(name)
    [secret] = [volume["secret"] for volume in pod["volumes"] if volume["name"] == "key"]
    [mount] = [mount for mount in container["volumeMounts"] if mount["name"] == "key"]
    assert {"name": "KVFERRY_KEY_FILE", "value": f"{mount['mountPath']}/{secret['items'][0]['path']}"} in container[
        "env"
    ]
    assert f"Secret/{secret['secretName']}" in DOCUMENTS
    assert (secret["defaultMode"], "fsGroup" in pod["securityContext"], "subPath" in mount) == (0o440, True, False)
    assert pod["enableServiceLinks"] is False
