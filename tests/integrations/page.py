"""Runs the snippets of docs/frameworks.md."""

import re

from rpcloader import RemoteDataLoader, RemoteDataset
from tests.integrations.samples import BATCH
from tests.nodes import ROOT

PAGE = ROOT / "docs" / "frameworks.md"


def snippets():
    """(heading, code) for each Python block."""
    found, heading = [], None
    pattern = r"^#+ ([^\n]+)|^```python\n(.*?)^```"
    for title, code in re.findall(pattern, PAGE.read_text(), re.MULTILINE | re.DOTALL):
        heading = title or heading
        if code:
            found.append((heading, code))
    return found


def run_snippet(heading, **names):
    """Returns the names as the snippet left them."""
    (code,) = [code for title, code in snippets() if title == heading]
    assumed = {"RemoteDataLoader": RemoteDataLoader, "RemoteDataset": RemoteDataset}
    scope = {"__name__": "__main__", "batch_size": BATCH, **assumed, **names}
    exec(compile(code, f"{PAGE.name}: {heading}", "exec"), scope)
    return scope
