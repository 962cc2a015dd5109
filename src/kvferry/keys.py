"""Where a process's keys come from, and how it follows a key file that changes."""

import functools
import logging
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kvferry.errors import UsageError

log = logging.getLogger("kvferry")

KEY_VARIABLE = "KVFERRY_KEY"
FILE_VARIABLE = "KVFERRY_KEY_FILE"
REREAD_AFTER_S = 1.0
MAX_KEYS = 64  # a listener tries each on every caller
_SHORT = 16


class Keys:
    """The given keys, else those of the environment, else that of this user's key file, which is made on first use.

    A process proves and signs with the first key, and accepts all. Raises UsageError if there is none to be had.
    """

    def __init__(self, given: str | Sequence[str] | None = None) -> None:
        key, named_file = os.environ.get(KEY_VARIABLE), os.environ.get(FILE_VARIABLE)
        self._file: _NamedFile | None = None
        self._fixed: tuple[str, ...] = ()
        if given:
            self._fixed = (given,) if isinstance(given, str) else tuple(given)
        elif key and named_file:
            raise UsageError(f"both {KEY_VARIABLE} and {FILE_VARIABLE} are set: unset one")
        elif named_file:
            self._file = _named_file(Path(os.path.expanduser(named_file)).absolute())
            self._file.read()
        else:
            self._fixed = (key or _read_user_file(),)
        _warn_if_short(self._fixed)

    @property
    def all(self) -> tuple[str, ...]:
        """As they are now."""
        return self._file.keys() if self._file else self._fixed

    @property
    def first(self) -> str:
        return self.all[0]

    @property
    def can_change(self) -> bool:
        return self._file is not None


class _NamedFile:
    """While it cannot be used, its last keys stay."""

    def __init__(self, path: Path) -> None:
        self._path, self._problem = path, ""
        self._keys, self._read_at = _read_named_file(path), time.monotonic()

    def keys(self) -> tuple[str, ...]:
        if time.monotonic() - self._read_at >= REREAD_AFTER_S:
            self.read()
        return self._keys

    def read(self) -> None:
        self._read_at = time.monotonic()
        try:
            keys = _read_named_file(self._path)
        except UsageError as error:
            if str(error) != self._problem:
                log.warning("%s. The keys that were read before stay in use", error)
            self._problem = str(error)
            return
        if keys != self._keys:
            log.info("the key file %s has changed, and has %d key(s)", self._path, len(keys))
        self._keys, self._problem = keys, ""


_named_file = functools.cache(_NamedFile)  # so that all parts of a process change keys together


def is_in_environment() -> bool:
    return bool(os.environ.get(KEY_VARIABLE) or os.environ.get(FILE_VARIABLE))


def key_file() -> Path:
    """Where this user's key file lies, or would."""
    try:
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvferry" / "key"
    except RuntimeError as error:
        raise UsageError("this user has no home directory for a key file: set KVFERRY_KEY instead") from error


def _read_named_file(path: Path) -> tuple[str, ...]:
    """One key a line. Kubernetes mounts a Secret for all to read unless told otherwise, so that is only warned of."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # a pipe would block the next read, and a device may have no end
            raise UsageError(f"{FILE_VARIABLE}: {path} is not a regular file")
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise UsageError(f"{FILE_VARIABLE}: {path} is not UTF-8 text") from error
    except OSError as error:
        raise UsageError(f"{FILE_VARIABLE}: cannot read {path}: {error.strerror}") from error
    if mode & stat.S_IWOTH:
        raise UsageError(f"{FILE_VARIABLE}: every user may write {path}: give it mode 0440")
    if mode & stat.S_IROTH:
        _warn_once(f"every user may read the key file {path}: give it mode 0440")
    keys = []
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if " " in line or not line.isprintable():
            raise UsageError(f"{FILE_VARIABLE}: line {number} of {path} has a blank or a control character in its key")
        keys.append(line)
    if not keys:
        raise UsageError(f"{FILE_VARIABLE}: {path} holds no key")
    if len(keys) > MAX_KEYS:
        raise UsageError(f"{FILE_VARIABLE}: {path} has {len(keys)} lines, and may hold at most {MAX_KEYS} keys")
    _warn_if_short(keys)
    return tuple(keys)


def _read_user_file() -> str:
    path = key_file()
    try:
        if not path.exists():
            _create_key_file(path)
        if path.stat().st_mode & 0o077:
            raise UsageError(
                f"other users have access to the key file: run chmod 600 {path}, or name it in {FILE_VARIABLE}"
            )
        key = path.read_text().strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot use the key file {path} ({error}): set KVFERRY_KEY instead") from error
    if not key:
        raise UsageError(f"the key file {path} is empty: delete it, or write a key into it")
    return key


def _create_key_file(path: Path) -> None:
    """Ranks start together, so the file appears whole or not at all, and the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return


def _warn_if_short(keys: Sequence[str]) -> None:
    if any(len(key) < _SHORT for key in keys):
        _warn_once(f"a key has fewer than {_SHORT} characters, and can be guessed: use `openssl rand -hex 32`")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
