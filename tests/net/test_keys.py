import errno
import logging
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq
from zmq.utils import z85

from rpcloader.errors import AuthenticationError
from rpcloader.net import keys
from rpcloader.net.keys import key_path, load_key, replace_key

VERSION_1 = (Path(__file__).parent / "samples/key-v1.txt").read_text()
VERSION_1_FINGERPRINT = "c41d8a28f6a4"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "key"


def write_private(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(0o600)


def failing_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_path_comes_from_argument_then_variable_then_config_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RPCLOADER_KEY_FILE", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    assert key_path() == tmp_path / ".config/rpcloader/key"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    assert key_path() == tmp_path / "xdg/rpcloader/key"
    monkeypatch.setenv("RPCLOADER_KEY_FILE", "~/named")
    assert key_path() == tmp_path / "named"
    assert key_path("explicit") == tmp_path / "explicit"


def test_first_use_makes_a_private_key_and_logs_it_once(tmp_path, caplog):
    path = tmp_path / "new/folder/key"
    with caplog.at_level(logging.INFO):
        key = load_key(path)
        assert load_key(path) == key
    assert [str(path) in message for message in caplog.messages] == [True]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    assert zmq.curve_public(key.node_secret) == key.node_public != key.trainer_public


def test_repr_shows_no_half_of_the_key(path):
    assert repr(load_key(path)) == f"Key(path={path!r})"


def test_missing_key_is_an_error_without_create(path):
    with pytest.raises(AuthenticationError, match="no key file at"):
        load_key(path, create=False)
    assert not path.exists()


@pytest.mark.parametrize("hard_links", [True, False])
def test_racing_creators_agree(path, monkeypatch, hard_links):
    racers = 8
    all_found_nothing = threading.Barrier(racers, timeout=30)
    link = os.link if hard_links else failing_with(errno.EPERM)

    def link_together(source, target):
        all_found_nothing.wait()
        link(source, target)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(racers) as pool:
        assert set(pool.map(load_key, [path] * racers)) == {load_key(path)}
    assert list(path.parent.iterdir()) == [path]


def test_reader_waits_for_a_claimed_name_to_be_filled(path, monkeypatch):
    write_private(path, "")
    monkeypatch.setattr(keys.time, "sleep", lambda seconds: write_private(path, VERSION_1))
    assert load_key(path).fingerprint == VERSION_1_FINGERPRINT


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1,
        "\ufeff" + VERSION_1.replace("\n", "\r\n"),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("\n", " \n\n\t").replace(" ", "\xa0"),
        VERSION_1.rstrip(),
    ],
    ids=["as written", "bom and crlf", "utf-16", "stray spaces", "no last newline"],
)
def test_version_1_stays_readable_however_it_was_pasted(path, content):
    write_private(path, content)
    key = load_key(path)
    assert z85.decode(key.node_secret) + z85.decode(key.trainer_secret) == bytes(range(64))
    assert key.fingerprint == VERSION_1_FINGERPRINT


@pytest.mark.parametrize("use", [load_key, replace_key])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (bytes(range(256)), "not an rpcloader key"),
        ("x" * 100_000, "too large"),
        (VERSION_1[:-10], "'trainer-secret' line"),
        (VERSION_1.replace("0a0b0c", "0a0b0d"), "halves don't match"),
        (VERSION_1 * 2, "more than one key"),
        (VERSION_1.replace("rpcloader-key 1", "rpcloader-key 2"), "version 2.*Upgrade"),
    ],
    ids=["empty", "binary", "huge", "cut short", "typo", "pasted twice", "newer"],
)
def test_unusable_file_is_named_and_kept(path, monkeypatch, use, content, cause):
    monkeypatch.setattr(keys, "_CLAIM_WAIT_S", 0)
    write_private(path, content)
    before = path.read_bytes()
    with pytest.raises(AuthenticationError, match=cause) as caught:
        use(path)
    assert str(path) in str(caught.value)
    assert "0001020304" not in str(caught.value)
    assert path.read_bytes() == before


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_key_open_to_others_gives_the_chmod_command(tmp_path, mode):
    path = tmp_path / "my key"
    path.write_text(VERSION_1)
    path.chmod(mode)
    with pytest.raises(AuthenticationError) as caught:
        load_key(path)
    assert f"chmod 600 '{path}'" in str(caught.value)


@pytest.mark.parametrize(("make", "cause"), [(os.mkdir, "a folder"), (os.mkfifo, "not a regular")])
def test_only_a_regular_file_is_opened(path, make, cause):
    make(path)
    with pytest.raises(AuthenticationError, match=cause):
        load_key(path)


def test_failed_write_names_the_remedy_and_leaves_nothing(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.ENOSPC))
    with pytest.raises(AuthenticationError, match=r"can't write.*No space.*RPCLOADER_KEY_FILE"):
        load_key(path)
    assert list(path.parent.iterdir()) == []


def test_replacing_goes_through_a_symbolic_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    old = load_key(link)
    new = replace_key(link)
    assert old.fingerprint != new.fingerprint == load_key(path).fingerprint
    assert link.is_symlink()
    assert set(path.parent.iterdir()) == {path, link}


def test_read_only_key_is_used_but_not_replaced(path):
    key = replace_key(path)
    path.chmod(0o400)
    with pytest.raises(AuthenticationError, match=r"read-only.*chmod 600"):
        replace_key(path)
    assert load_key(path) == key
