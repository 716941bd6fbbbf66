"""Which packages an ssh host is asked for, and how. tests/cluster has real hosts and a real uv."""

import json
import sys

import pytest

from rpcloader.elastic.ssh.on_host import environment
from rpcloader.elastic.ssh.on_host.channel import AgentError
from rpcloader.elastic.ssh.packages import installed_packages
from tests.scripts import write_files


def test_the_trainers_packages_become_requirements(tmp_path, monkeypatch):
    def install(name, version="1", requires=(), origin=None, by="pip", into="site-packages"):
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {"METADATA": about + "".join(f"Requires-Dist: {r}\n" for r in requires)}
        files |= {"INSTALLER": by} | ({"direct_url.json": json.dumps(origin)} if origin else {})
        write_files(tmp_path / into / f"{name}-{version}.dist-info", files)

    install("torch", "2.6.0+cu124", ["sympy", "cuda-toolkit[cublas]==12; os_name == 'posix'"])
    install("cuda_toolkit", requires=["nvidia-cublas"])
    for name in ("nvidia_cublas", "nvidia_dali", "sympy", "rpcloader"):
        install(name)
    install("patched", "1+mine")
    install("sympy", "0", into="later/site-packages")
    install("my_project", into="project")
    install("editable", origin={"url": "file:///src", "dir_info": {"editable": True}})
    install("built_here", origin={"url": "file:///src", "dir_info": {}})
    install("from_conda", origin={"url": "file:///build"}, by="conda")
    install("forked", origin={"url": "ssh://git/x", "vcs_info": {"vcs": "git", "commit_id": "ab"}})
    folders = ("project", "site-packages", "later/site-packages")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / folder) for folder in folders])
        requirements, local = installed_packages()
    assert list(requirements.values()) == [
        "forked @ git+ssh://git/x@ab",
        "from-conda==1",
        "nvidia-dali==1",
        "patched==1+mine",
        "sympy==1",
        "torch==2.6.0",
    ]
    assert local == ["built-here"]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """With a uv that fails as the given lines of a shell's `case` say. Returns its installs too."""
    for name in environment._INDEX_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def run(cases):
        calls, uv = tmp_path / "calls", tmp_path / "uv"
        calls.write_text("")
        uv.write_text(f'#!/bin/sh\necho "$*" >>{calls}\ncase "$*" in {cases} esac\n')
        uv.chmod(0o755)
        made = environment.HostEnvironment(tmp_path, str(uv), {n: n for n in ("torch", *"ABCD")})
        made.folder.mkdir(parents=True, exist_ok=True)
        missing = made.prepare()
        return missing, [line for line in calls.read_text().splitlines() if "pip install" in line]

    return run


@pytest.mark.parametrize("has_cpu_build", [True, False])
def test_all_packages_come_from_where_torch_did(prepare, has_cpu_build):
    missing, installs = prepare("" if has_cpu_build else "*backend=cpu*) exit 1;;")
    assert not missing and installs[-1].endswith("-- A B C D")
    assert ["backend=cpu" in line for line in installs[-2:]] == [has_cpu_build] * 2


def test_a_missing_package_is_asked_for_again_but_not_built_again(prepare):
    missing, _ = prepare("*' B'*) echo down; exit 1;; *' D') echo Failed to build; exit 1;;")
    assert missing == {"B": "down", "D": "Failed to build"}
    missing, [install] = prepare("")
    assert list(missing) == ["D"] and install.endswith("-- B")


def test_an_environment_that_was_left_unfinished_is_made_again(prepare):
    with pytest.raises(AgentError, match=r"(?s)can't install torch.*--python.*down"):
        prepare("*' torch') echo down; exit 1;;")
    assert prepare("")[1][0].endswith("-- torch")
