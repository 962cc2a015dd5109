"""Falls back to UCX where a deployment's NIXL plugin cannot start on this machine."""

from dataclasses import replace

from kvferry.deployment.description import Deployment
from kvferry.deployment.nixl_plugin import DEFAULT_PLUGIN
from kvferry.tools.synthetic.nixl_plugin import why_unusable


def with_usable_plugin(deployment: Deployment) -> Deployment:
    """The deployment as it is, or else with UCX and a warning."""
    plugin = deployment.nixl_plugin
    reason = None if plugin == DEFAULT_PLUGIN else why_unusable(plugin)
    if reason is None:
        return deployment
    warning = f"warning: NIXL's plugin {plugin} cannot run on this machine, so {DEFAULT_PLUGIN} stands in ({reason})"
    return replace(deployment, nixl_plugin=DEFAULT_PLUGIN, plugin_notices=(*deployment.plugin_notices, warning))
