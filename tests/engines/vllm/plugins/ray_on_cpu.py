"""Ray for vLLM's CPU build in a network namespace. Run as a module, it is the `ray` command."""

import os


def platform():
    """A plug-in for vLLM, whose CPU platform names no Ray resource. A worker then claims a GPU and never uses it."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"
    return "vllm.platforms.cpu.CpuPlatform"


def main():
    """Even when it is given its address, Ray would look it up by the route to a public host."""
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    ray_constants.ENABLE_RAY_CLUSTER = True  # off in the environment, which keeps Ray's other processes from looking
    services.get_node_ip_address = lambda address=None: os.environ["VLLM_HOST_IP"]
    scripts.main()


if __name__ == "__main__":
    main()
