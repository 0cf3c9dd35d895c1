"""The parts of `make accept-gpu`. Each also runs alone, as a module.

They run from a clone with nothing installed, so this puts the clone's packages on the path.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = [str(ROOT / name) for name in ("", "export", "build", "client")]

sys.path[:0] = [folder for folder in SOURCE_FOLDERS if folder not in sys.path]
