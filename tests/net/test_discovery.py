import errno
import os
import shutil
from contextlib import closing

import pytest

from rpcloader.net import discovery
from rpcloader.net.addresses import Address
from rpcloader.net.discovery import STALE_AFTER_S, Announcement, Announcer, read_announced
from tests.nodes import wait_until

NODE = Address("node01", 6543)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "job" / "pool"


def age_entries(folder, seconds):
    for entry in folder.iterdir():
        then = entry.lstat().st_mtime - seconds
        os.utime(entry, (then, then), follow_symlinks=False)


def test_nodes_come_and_go(folder):
    assert read_announced(folder) == []
    addresses = [Address("10.0.0.1", 1), Address("fe80::1%eth0", 2), Address("rack_1_2", 3)]
    announcements = [Announcement(folder, address) for address in reversed(addresses)]
    assert read_announced(folder) == addresses
    for announcement in announcements:
        announcement.withdraw()
    assert read_announced(folder) == []
    assert list(folder.iterdir()) == []


def test_withdrawing_is_final_and_spares_a_successor(folder):
    first, successor = Announcement(folder, NODE), Announcement(folder, NODE)
    assert read_announced(folder) == [NODE]
    first.withdraw()
    first.withdraw()
    assert read_announced(folder) == [NODE]
    successor.withdraw()
    successor.refresh()
    assert read_announced(folder) == []


def test_stale_entry_is_skipped_until_refreshed(folder):
    announcement = Announcement(folder, NODE)
    age_entries(folder, STALE_AFTER_S + 60)
    assert read_announced(folder) == []
    announcement.refresh()
    assert read_announced(folder) == [NODE]


@pytest.mark.parametrize("skew_s", [-3600, 300])
def test_clocks_may_differ(folder, skew_s):
    Announcement(folder, NODE)
    age_entries(folder, skew_s)
    assert read_announced(folder) == [NODE]


def test_refresh_restores_a_removed_folder(folder):
    announcement = Announcement(folder, NODE)
    shutil.rmtree(folder.parent)
    announcement.refresh()
    assert read_announced(folder) == [NODE]


def test_failing_refresh_warns_once_and_recovers(folder, caplog):
    announcement = Announcement(folder, NODE)
    shutil.rmtree(folder)
    folder.touch()
    announcement.refresh()
    announcement.refresh()
    assert [str(folder) in message for message in caplog.messages] == [True]
    folder.unlink()
    announcement.refresh()
    assert read_announced(folder) == [NODE]


def test_announcing_fails_at_once_if_no_trainer_could_see_it(tmp_path):
    with pytest.raises(ValueError, match="can't announce two words:1"):
        Announcement(tmp_path, Address("two words", 1))
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        Announcement(tmp_path / "file", NODE)


def test_other_things_in_the_folder_are_skipped_and_never_swept(folder):
    sweeper = Announcement(folder, NODE)
    ending = "_0123456789abcdef.rpcloader"
    (folder / f"genuine_1{ending}").touch()
    (folder / "notes.txt").write_text("other:1\n")
    (folder / "cut_1_0123").touch()
    (folder / f"port_99999{ending}").touch()
    (folder / f"two%20words_1{ending}").touch()
    (folder / f"filled_1{ending}").write_bytes(b"x" * 100_000)
    (folder / f"folder_1{ending}").mkdir()
    (folder / f"link_1{ending}").symlink_to("nowhere")
    os.mkfifo(folder / f"fifo_1{ending}")
    assert read_announced(folder) == [Address("genuine", 1), NODE]

    names = set(os.listdir(folder))
    age_entries(folder, STALE_AFTER_S + 60)
    sweeper.refresh()
    sweeper.sweep()
    assert names - set(os.listdir(folder)) == {f"genuine_1{ending}"}


@pytest.mark.parametrize("server_behind_s", [0, 3600])
def test_sweeping_goes_by_the_file_servers_clock(folder, server_behind_s):
    suspended = Announcement(folder, Address("suspended", 1))
    age_entries(folder, STALE_AFTER_S + 60)
    Announcement(folder, Address("live", 1))
    sweeper = Announcement(folder, NODE)
    age_entries(folder, server_behind_s)
    sweeper.sweep()
    assert sorted(name.split("_")[0] for name in os.listdir(folder)) == ["live", "node01"]
    suspended.refresh()
    assert Address("suspended", 1) in read_announced(folder)


def test_announcer_refreshes_until_it_is_closed(folder, monkeypatch):
    monkeypatch.setattr(discovery, "REFRESH_INTERVAL_S", 0.01)
    with closing(Announcer(Announcement(folder, NODE))):
        (entry,) = folder.iterdir()
        entry.unlink()
        wait_until(entry.exists)
    assert not entry.exists()


def test_unreadable_folder_is_not_taken_for_empty(folder, monkeypatch):
    def refuse(path):
        raise OSError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Permission denied"):
        patch.setattr(os, "scandir", refuse)
        read_announced(folder)


def test_path_that_turns_out_to_be_a_host_file(tmp_path):
    path = tmp_path / "hosts"
    path.write_text("b:1\na:1\n")
    assert read_announced(path) == [Address("b", 1), Address("a", 1)]
    path.write_text("a:1\nb:x\n")
    with pytest.raises(ValueError, match="line 2"):
        read_announced(path)
    path.write_text("a:1\nlocal\n")
    with pytest.raises(ValueError, match="too late to name 'local'"):
        read_announced(path)
