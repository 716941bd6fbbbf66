"""Where a Python that we start looks for modules."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def python_path() -> str:
    """A PYTHONPATH that finds whatever this process finds, rpcloader included."""
    paths = [*(os.path.abspath(path) for path in sys.path), str(PACKAGE.parent)]
    return os.pathsep.join(dict.fromkeys(paths))
