import subprocess
import sys

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.tools.check.plan_only import plan
from kvferry.tools.check.scenario import build_scenario
from kvferry.tools.synthetic.dry_plan import DryPlan, DryRank
from tests.deployment.support import HYBRID, MLA, recipe, write_model, write_yaml

DP = {"enable_attention_dp": True}


@pytest.mark.parametrize("model", [HYBRID, MLA], ids=["hybrid", "mla"])
@pytest.mark.parametrize(
    ("context", "generation"),
    [
        ({"tp_size": 2, "pp_size": 2}, {"tp_size": 3, "context_parallel_size": 2}),
        ({"tp_size": 2, "pp_size": 2} | DP, {"tp_size": 3} | DP),
        ({"tp_size": 8}, {"tp_size": 2, "context_parallel_size": 2} | DP),
    ],
)
def test_sharing_descriptions_and_trips_gives_the_reads_of_planning_each_rank(tmp_path, model, context, generation):
    path = write_yaml(tmp_path, {"context_servers": context, "generation_servers": generation})
    scenario = build_scenario(load_deployment(path), write_model(tmp_path, model), 100, "cpu")
    expected = []
    for trip, (senders, receivers) in enumerate(scenario.routes):
        sources = [DryRank(scenario.sending, rank, scenario.sent) for rank in senders]
        for rank in receivers:
            plans = DryPlan(sources, DryRank(scenario.receiving, rank, scenario.request)).plans(scenario.request)
            expected.append((trip, rank, {sender: each.nbytes for sender, each in plans.items()}))
    assert [(read.trip, read.receiver, read.senders) for read in plan(scenario).reads] == expected


def test_it_imports_neither_torch_nor_transformers(tmp_path):
    path = write_yaml(tmp_path, recipe("vllm", {}, {}, model={"path": write_model(tmp_path, MLA)}))
    command = [sys.executable, "-X", "importtime", "-m", "kvferry", "check", path, "--plan-only", "--rate", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"numpy", "torch", "transformers"} == {"numpy"}
