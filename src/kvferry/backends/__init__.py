"""How bytes get from one process to another. See docs/backends.md for writing a backend."""

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.copier import Cancel, Copy
from kvferry.backends.ring import Ring
from kvferry.reactor import Done

__all__ = ["Backend", "Cancel", "Context", "Copy", "Done", "Inlet", "Outlet", "Ring"]
