"""Listens to calls that vLLM has no hook for."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of this one object's method is `wrapper(method, ...)`. Its class may still be patched."""
    own = vars(owner).get(name)

    @functools.wraps(getattr(owner, name))
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(own or getattr(type(owner), name).__get__(owner), *args, **kwargs)

    setattr(owner, name, wrapped)
