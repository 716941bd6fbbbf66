"""Where a Python that we start looks for modules."""

import os
import sys
from pathlib import Path


def python_path() -> str:
    """A PYTHONPATH that finds whatever this process finds, rpcloader included."""
    paths = [*(os.path.abspath(path) for path in sys.path), str(Path(__file__).parents[2])]
    return os.pathsep.join(dict.fromkeys(paths))
