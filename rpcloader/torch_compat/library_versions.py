"""The libraries whose versions a trainer compares with its nodes'."""

import numpy as np
import torch


def library_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "numpy": np.__version__}
