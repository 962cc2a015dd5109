"""Reaches the calls and the objects that an engine has no hook for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of this one object's method is `wrapper(method, ...)`. Its class may still be patched."""
    own = vars(owner).get(name)

    @functools.wraps(getattr(owner, name))
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(own or getattr(type(owner), name).__get__(owner), *args, **kwargs)

    setattr(owner, name, wrapped)


def caller(*kinds: type) -> Any:
    """The nearest object of one of these classes whose method has led here, or None."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(found := frame.f_locals.get("self"), kinds):
            return found
        frame = frame.f_back
    return None
