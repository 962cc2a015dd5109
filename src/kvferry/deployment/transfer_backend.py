"""Which backend the two sides use, from their settings, TensorRT-LLM's variables and `--backend`."""

from kvferry.deployment.description import Side
from kvferry.deployment.schema import Reader

_KEY = "cache_transceiver_config.backend"
_VARIABLES = {f"TRTLLM_USE_{name.upper()}_KVCACHE": name for name in ("nixl", "ucx", "mooncake", "mpi")}
_REFUSED = ("mooncake", "mpi")
_INSTEAD = "write NIXL or UCX for a fabric, or DEFAULT to take the fastest that works"


def choose_backend(reader: Reader, sides: list[Side], override: str | None) -> tuple[str, tuple[str, ...]]:
    """The backend's name, and what to tell the user about the choice. Errors go to `reader`."""
    notices: list[str] = []
    names = set()
    for side in sides:
        if side.servers.cache_transceiver_config.transceiver_runtime == "CPP":
            notices.append("transceiver_runtime is CPP, but kvferry has a single runtime; the named backend runs")
        names.add(_backend_of(reader, side, override, notices))
    choices = sorted(names - {"auto"}) or ["auto"]
    if len(choices) > 1:
        reader.error(sides[-1].path_of(_KEY), f"the two sides must use one backend, but name {' and '.join(choices)}")
    if override or any(side.servers.cache_transceiver_config.backend != "DEFAULT" for side in sides):
        notices.extend(
            f"warning: {variable}=1 is set, but the backend is {choices[0]}; only backend DEFAULT consults it"
            for side in sides
            for variable in _variables_set(side)
            if _VARIABLES[variable] != choices[0]
        )
    return choices[0], tuple(dict.fromkeys(notices))


def _backend_of(reader: Reader, side: Side, override: str | None, notices: list[str]) -> str:
    written = side.servers.cache_transceiver_config.backend
    name = (written or "auto").lower()
    if name in _REFUSED:
        reader.error(side.path_of(_KEY), f"kvferry has no {written} backend; {_INSTEAD}")
        return "auto"
    if override is not None:
        if name not in ("auto", "default", override.lower()):
            notices.append(f"--backend {override} overrides the file's backend {written}")
        return override.lower()
    if written is None:
        notices.append("no cache_transceiver_config names a backend, so it is auto")
    if name != "default":
        return name
    variables = _variables_set(side)
    if not variables:
        return "auto"
    name = _VARIABLES[variables[0]]
    if name in _REFUSED:
        text = f"is DEFAULT, and {variables[0]}=1 asks for a backend that kvferry lacks; unset it"
        reader.error(side.path_of(_KEY), text)
        return "auto"
    notices.append(f"backend DEFAULT means {name}, because {variables[0]}=1")
    return name


def _variables_set(side: Side) -> list[str]:
    return [variable for variable in _VARIABLES if side.variable(variable) == "1"]
