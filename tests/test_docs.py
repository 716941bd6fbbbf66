"""The snippets in the README and docs run. Frameworks and compute test their own."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import random_split
from torchvision.datasets import ImageFolder

import rpcloader
from tests.nodes import ROOT
from tests.toys import Numbers

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name} {number}": code
    for page in PAGES
    if page.name not in ("frameworks.md", "compute.md")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, nodes, heavy_node, tmp_path, monkeypatch):
    if "ImageFolder" in SNIPPETS[name]:
        nodes = [heavy_node]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made up")
    for number in range(6):
        (tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / f"class{number % 2}/{number}.png")
    names = {
        "__name__": "__main__",
        **{public: getattr(rpcloader, public) for public in rpcloader.__all__},
        **{"torch": torch, "ImageFolder": ImageFolder, "random_split": random_split},
        **{"nodes": nodes, "root": tmp_path, "checkpoint": tmp_path / "state.pt"},
        **{"transform": np.array, "train_set": Numbers(), "train_step": len},
        **{"open_bucket": lambda credentials: {"a": credentials}, "keys": ["a"]},
    }
    code = SNIPPETS[name].replace('"node[01-08]"', "nodes").replace('"/data/train"', "root")
    exec(code, names)
    loaders = [v for v in names.values() if isinstance(v, rpcloader.RemoteDataLoader)]
    assert all(list(loader) for loader in loaders) and (loaders or "batch" in names)
    names.clear()  # Its classes refer to it, and would keep its pools until a collection.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
