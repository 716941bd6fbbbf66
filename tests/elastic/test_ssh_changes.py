"""Which changes to synced files are noticed, by a look at all of them and through inotify."""

import os
from pathlib import Path

import pytest

from rpcloader.elastic.ssh import changes
from rpcloader.elastic.ssh.changes import SyncedFiles
from tests.scripts import write_files


@pytest.fixture(params=["few files", "many files"])
def project(request, tmp_path, monkeypatch):
    files = ["project/data/a", "project/data/deep/b", "project/train.log", "far/c", "far/d/e"]
    write_files(tmp_path, dict.fromkeys(files, "old"))
    monkeypatch.chdir(tmp_path / "project")
    os.symlink(tmp_path / "far/c", "file link")
    os.symlink(tmp_path / "far/d", "data/folder link")
    os.symlink("..", "data/deep/loop")
    if request.param == "many files":
        monkeypatch.setattr(changes, "_FEW_FILES", 0)
    return tmp_path / "project"


@pytest.mark.parametrize(
    "name", ["data/a", "data/deep/b", "data/new", "labels.pth", "file link", "data/folder link/e"]
)
def test_a_written_file_is_named(project, name):
    files = SyncedFiles([str(project)])
    assert files.change() is None
    Path(name).write_text("newer")
    assert files.change() == files.change() == str(project / name)
    assert SyncedFiles([str(project)]).version != files.version


def test_removals_and_a_replaced_file_are_noticed(project):
    folder, file = SyncedFiles([str(project / "data")]), SyncedFiles([str(project / "data/a")])
    os.unlink("data/deep/b")
    assert (folder.change(), file.change()) == (str(project / "data/deep"), None)
    Path("next").write_text("newer")
    os.replace("next", "data/a")
    assert file.change() == str(project / "data/a")


def test_logs_and_checkpoints_are_no_change_in_a_project_but_are_among_data(project):
    whole, data = SyncedFiles([str(project)]), SyncedFiles([str(project / "data")])
    write_files(project, dict.fromkeys(["train.log", "checkpoints/1.pt", "data/x.log"], "newer"))
    assert whole.change() is None
    assert SyncedFiles([str(project)]).version == whole.version
    assert data.change() == str(project / "data/x.log")


def test_among_many_files_only_folders_with_a_write_are_listed_again(tmp_path, monkeypatch):
    write_files(tmp_path, {"data/a": "", "train.log": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(changes, "_FEW_FILES", 0)
    files, listed, listdir = SyncedFiles([str(tmp_path)]), [], os.listdir
    Path("train.log").write_text("a line")
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
        assert files.change() is None
    assert listed == [str(tmp_path)]
