"""`kvferry sweep --init`."""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from kvferry.errors import UsageError


def write_starter(path: Path) -> list[str]:
    """Writes a config that runs on this host as it is. Returns what the user should be told."""
    text = files(__package__).joinpath("starter.yaml").read_text()
    notices = []
    if not any(map(find_spec, ("nixl_cu12", "nixl_cu13"))):
        text = text.replace("- {backend: NIXL}", "# - {backend: NIXL}")
        notices.append("NIXL is not installed, so its line is a comment; kvferry's `nixl` extra installs it")
    try:
        with path.open("x") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already; name another file with -c") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return notices
