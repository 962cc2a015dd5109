"""Downloads the Python source of every supported vLLM release, and prints the value for KVFERRY_VLLM_SOURCES.

export KVFERRY_VLLM_SOURCES=$(python -m tests.engines.vllm.releases FOLDER)
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from kvferry.engines.vllm.versions import NEWEST, OLDEST


def download(release, target):
    """From its wheel, which pip need not build. The target appears only once it is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        scratch = Path(name)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", scratch, f"vllm=={release}.*"], check=True, stdout=sys.stderr)
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            wheel.extractall(scratch / "source", [file for file in wheel.namelist() if file.endswith(".py")])
        (scratch / "source").rename(target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the sources for the next time")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    targets = [folder / f"0.{minor}" for minor in range(OLDEST[1], NEWEST[1] + 1)]
    for target in targets:
        if not target.exists():
            download(target.name, target)
    print(*targets, sep=":")


if __name__ == "__main__":
    main()
