"""A small package index, made of wheels that are packed from this environment.

torch alone is too large for that. Its wheel holds only a path to its files, which each host mounts.
"""

import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rpcloader.elastic.ssh.packages import find_uv

SITE = Path(sysconfig.get_path("purelib"))


def _requirements(name):
    lines = map(Requirement, metadata.requires(name) or ())
    wanted = (line for line in lines if not line.marker or line.marker.evaluate({"extra": ""}))
    names = (canonicalize_name(line.name) for line in wanted)
    return [name for name in names if not name.startswith(("nvidia", "cuda", "triton"))]


def write_wheel(folder, name, version, files, requires=()):
    """`files` has text or a file's path by each name."""
    stem = f"{name.replace('-', '_')}-{version}"
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = files | {
        f"{stem}.dist-info/METADATA": about + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{member},,\n" for member in files)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content if isinstance(content, str) else content.read_bytes())


class Index:
    """The wheels, and a trainer's environment that has been installed from them."""

    def __init__(self, root):
        self.wheels, self.python = root / "simple", root / "trainer/bin/python"
        # Under any other name, a loader would take what is in it for the user's own code.
        self.torch_files = root / "torch/site-packages"
        self.torch_files.mkdir(parents=True)
        for name in ("torch", "torchgen", "functorch", "nvidia"):
            if (SITE / name).exists():
                (self.torch_files / name).symlink_to(SITE / name)
        waiting = _requirements("rpcloader")
        while waiting:
            if not (self.wheels / (name := waiting.pop())).exists():
                self._pack(name)
                waiting += _requirements(name)
        for version in ("1.0", "2.0"):
            write_wheel(self.wheels, "decoder", version, {"decoder.py": f"VERSION = {version}"})
        write_wheel(root / "private", "in-house", "1.0", {"in_house.py": ""})
        self._uv(root, "venv", f"--python={sys.executable}", root / "trainer")
        indexes = ["--no-index", *(f"--find-links={w.parent}" for w in root.glob("*/*/*.whl"))]
        packages = [*_requirements("rpcloader"), "decoder==1.0", "in-house"]
        self._uv(root, "pip", "install", f"--python={self.python}", *indexes, *packages)
        (self.python.parent / "uv").symlink_to(find_uv())

    def _uv(self, root, *arguments):
        command = [find_uv(), "--offline", "--no-config", f"--cache-dir={root}/cache"]
        subprocess.run([*command, "--quiet", *arguments], check=True, env={})

    def _pack(self, name):
        if name == "torch":
            files = {"torch.pth": str(self.torch_files)}
        else:
            left_out = {"..", "__pycache__", "tests"}
            files = {
                str(file): Path(file.locate())
                for file in metadata.files(name)
                if not left_out & set(file.parts) and not file.parts[0].endswith(".dist-info")
            }
        version = metadata.version(name).partition("+")[0]
        write_wheel(self.wheels, name, version, files, _requirements(name))
