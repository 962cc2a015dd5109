"""TensorRT-LLM's Slurm benchmark and perf-sanity files, whose sides are `worker_config.ctx` and `.gen`."""

from kvferry.deployment.description import ROLES
from kvferry.deployment.formats.values import Node, left_out
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Outline, Section
from kvferry.deployment.serving_keys import Service

_NAMES = dict(zip(ROLES, ("ctx", "gen"), strict=True))


def matches(document: dict[str, object]) -> bool:
    return any(key.lower() == "worker_config" for key in document)


def outline(reader: Reader, document: dict[str, object]) -> Outline:
    top = Node(reader, document)
    sections = {}
    for role, name in _NAMES.items():
        workers = top["worker_config"][name]
        num_instances = top["hardware"][f"num_{name}_servers"].num_workers()
        if workers.value is None and num_instances != 0:
            reader.error(workers.path, "is missing")
        environment = _variables(top["environment"]["worker_env_var"])
        environment |= _variables(top["environment"][f"{name}_worker_env_var"])
        sections[role] = Section(
            role, "trtllm", workers.path, workers.mapping(), num_instances=num_instances, environment=environment
        )
    top["hardware"].refuse_slips("num_ctx_servers", "num_gen_servers")
    unread = top.other_keys("worker_config", "hardware", "environment", "metadata")
    notices = left_out(unread + top["worker_config"].other_keys(*_NAMES.values()))
    model = top["environment"]["model_path"].text() or top["metadata"]["model_name"].text()
    return Outline(
        sections, Service(model), notices=notices, benchmark_tokens=top["benchmark"]["input_length"].number()
    )


def _variables(node: Node) -> dict[str, str]:
    """From a line such as `A=1 B=2`."""
    assignments = (word.partition("=") for word in (node.text() or "").split())
    return {name: value for name, equals, value in assignments if equals}
