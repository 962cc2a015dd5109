"""Nodes for vLLM servers: network namespaces on one bridge, with no way out."""

import ctypes
import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.backends.hosts import ip, make_network

CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Node:
    namespace: str
    address: str

    @property
    def environment(self):
        """Puts vLLM's own traffic on the bridge."""
        interfaces = {"GLOO_SOCKET_IFNAME": "eth0", "UCX_NET_DEVICES": "eth0"}
        return interfaces | {"VLLM_HOST_IP": self.address, "VLLM_NIXL_SIDE_CHANNEL_HOST": ""}

    @contextmanager
    def entered(self):
        """Moves this thread to the node, and with it the sockets, threads and processes that it then makes."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as away:
            set_namespace(away)
            try:
                yield
            finally:
                set_namespace(home)


def set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def make_nodes(stack, count):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, for network namespaces")
    nodes = [Node(*place) for place in make_network(stack, count).items()]
    for node in nodes:
        ip(f"-n {node.namespace} link set lo up")
    return nodes
