import numpy as np

import kvferry as kf
from kvferry.planning import DryRun, RankInfo
from kvferry.testing import assert_planner_parity


@kf.register_planner
class FlatPlanner(kf.DefaultTransferPlanner):
    planner_id = "docs.flat"
    requirements = "architecture MyForCausalLM"

    @classmethod
    def supports_deployment(cls, architecture, topology):
        return architecture == "MyForCausalLM"

    def pair(self, *arguments):
        return kf.TransferPlan.from_fragments(*super().pair(*arguments).fragments())


def rank():
    latent = kf.Buffer(np.zeros((8, 16, 576), np.float16), "block token dim", layer=0, role="latent")
    table = kf.PageTable([kf.LayerGroup("full", [latent])])
    return RankInfo(table.layout, model="mine", architecture="MyForCausalLM")


assert DryRun([rank()], rank()).planner_id == "docs.flat"
assert_planner_parity(FlatPlanner, [rank()], rank())
