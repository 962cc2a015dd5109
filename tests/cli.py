import os
import subprocess
import sys

KVFERRY = [sys.executable, "-m", "kvferry"]


def kvferry(*arguments, **env):
    command = [*KVFERRY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"} | env, capture_output=True, text=True)
