"""For `--worker-extension-cls=hanging.Worker`: a forward pass hangs for as long as the file in HANG_FILE exists."""

import os
import time

import torch

from kvferry.engines.vllm import sleep


class Worker:
    def let_go_of_cache(self):
        """What a sleep does on a GPU, and not on a CPU."""
        sleep._unregister()


def hang(module, inputs):
    while os.path.exists(os.environ["HANG_FILE"]):
        time.sleep(0.05)


torch.nn.modules.module.register_module_forward_pre_hook(hang)
