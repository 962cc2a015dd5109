"""How a command tells what is neither its result nor an error."""

import sys


def tell(*notices: str) -> None:
    """Prints each on stderr, marked as a notice unless it is marked as a warning."""
    for notice in notices:
        print(notice if notice.startswith("warning:") else f"notice: {notice}", file=sys.stderr)
