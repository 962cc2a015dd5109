"""The file formats. Each module has `matches(document)` and `outline(reader, document)`, which finds the two sides.

`one_side` and `command_line` are apart: they read what `--context` and `--generation` are given.
"""

from kvferry.deployment.formats import slurm_benchmark, srt_slurm, trtllm_serve
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Outline

_FORMATS = (
    (trtllm_serve.matches, trtllm_serve.outline),
    (srt_slurm.matches, srt_slurm.outline),
    (slurm_benchmark.matches, slurm_benchmark.outline),
)


def outline_of(reader: Reader, document: dict[str, object]) -> Outline:
    """Errors go to `reader`. A file that matches no format is read as a serving file, which says what is missing."""
    outline = next((outline for matches, outline in _FORMATS if matches(document)), trtllm_serve.outline)
    return outline(reader, document)
