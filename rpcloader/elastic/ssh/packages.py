"""What the trainer has installed, as requirements for a host."""

import json
import re
import shutil
from importlib import metadata, util
from pathlib import Path

# The part of a version that names a build for some accelerator.
_BUILD_LABEL = re.compile(r"\+(cu[0-9]+|rocm[0-9.]+|xpu|cpu)$")
# Where torch requires these, they belong to its build, and the host's build brings its own.
_GPU_SUPPORT = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")


def find_uv() -> str | None:
    if util.find_spec("uv"):
        import uv

        return str(uv.find_uv_bin())
    return shutil.which("uv")


def installed_packages() -> tuple[dict[str, str], list[str]]:
    """Returns a requirement for each package, and the names of those that came from local files.

    An index is never asked for the local ones, since a stranger may own their names there.
    """
    found: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions():
        # A package anywhere else is the user's own project, whose source a loader sends.
        is_installed = Path(str(package.locate_file(""))).name in ("site-packages", "dist-packages")
        if is_installed and package.metadata["Name"]:
            found.setdefault(_normalized(package.name), package)  # The first is the one imported.
    requirements, local = {}, []
    for name in sorted(found.keys() - _gpu_support_of("torch", found) - {"rpcloader", "uv"}):
        package = found[name]
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        is_condas = (package.read_text("INSTALLER") or "").strip() == "conda"
        # conda records where a package was built, and a host needs another build of torch anyway.
        if not origin or is_condas or name == "torch":
            requirements[name] = f"{name}=={_BUILD_LABEL.sub('', package.version)}"
        elif not origin["url"].startswith("file:"):
            url = origin["url"]
            if source := origin.get("vcs_info"):
                url = f"{source['vcs']}+{url}@{source['commit_id']}"
            inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            requirements[name] = f"{name} @ {url}{inside}"
        elif not origin.get("dir_info", {}).get("editable"):
            local.append(name)
    return requirements, local


def _gpu_support_of(name: str, installed: dict[str, metadata.Distribution]) -> set[str]:
    found: set[str] = set()
    waiting = [name]
    while waiting:
        package = installed.get(waiting.pop())
        for line in (package.requires or ()) if package else ():
            required = _normalized(re.split(r"[^\w.-]", line)[0])
            if _GPU_SUPPORT.match(required) and required not in found:
                found.add(required)
                waiting.append(required)
    return found


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
