"""What release 0.1.0 promised, frozen.

`procmem.py` and `flat_planner.py` are the plug-ins of its manual, word for word, and `surface.json` is its public
surface. Users' code looks like them, so they are never edited to make a test pass. `site/` installs the backend.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SITE = Path(__file__).parent / "site"
