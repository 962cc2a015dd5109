"""The first forward pass that begins after the file KVFERRY_TEST_HANG has appeared never returns."""

import os
import sys
import time
from contextlib import suppress

if "--role" in sys.orig_argv:
    import torch

    def hang(*_):
        with suppress(FileNotFoundError):
            os.remove(os.environ["KVFERRY_TEST_HANG"])
            time.sleep(3600)

    torch.nn.modules.module.register_module_forward_pre_hook(hang)
