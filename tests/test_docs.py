"""The snippets in the README and docs run. Frameworks and compute test their own."""

import re
import subprocess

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


@pytest.mark.libraries
def test_the_video_recipe_hits_in_later_epochs(node, tmp_path):
    path = str(tmp_path / "clip.mp4")
    source = ["-f", "lavfi", "-i", "testsrc=duration=2:size=192x128:rate=25"]
    subprocess.run(["ffmpeg", "-v", "error", *source, "-c:v", "mpeg4", path], check=True)
    [code] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    names = {"__name__": "__main__", "torch": torch, "nodes": node, "paths": [path] * 4}
    names["RemoteDataLoader"] = rpcloader.RemoteDataLoader
    exec(code, names)
    with names["loader"] as loader:
        shapes = [clips.shape for _ in range(3) for clips in loader]
        assert shapes == [(2, 8, 3, 128, 192)] * 6 and loader.stats()["decode_hits"] >= 4
    names.clear()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
