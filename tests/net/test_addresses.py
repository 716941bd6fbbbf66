import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcloader.net.addresses import (
    MAX_HOST_FILE_BYTES,
    MAX_NODES,
    Address,
    Local,
    Login,
    WorkerList,
    parse_logins,
    parse_workers,
    read_host_file,
)

HOSTS = (Path(__file__).parent / "samples/hosts.txt").read_text()
HOSTS_NAMED = "node01:7000 node02:7000 store.example.org:6543 10.0.0.7:7001 [::1]:7002"

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def named(workers):
    return " ".join(map(str, workers.addresses))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a", "a:6543"),
        ("tcp://a:1, TCP://b/", "a:1 b:6543"),
        ("[::1]:7 [0:0::1]:7 [fe80::1%eth0]", "[::1]:7 [fe80::1%eth0]:6543"),
        ("b:1,a:1\n B:1;b:2", "b:1 a:1 b:2"),
        ("n[08-10,07]:1,m", "n08:1 n09:1 n10:1 n07:1 m:6543"),
        ("n[9-10, 003]:1", "n9:1 n10:1 n003:1"),
        ("r[1-2]n[01-02].ib:1", "r1n01.ib:1 r1n02.ib:1 r2n01.ib:1 r2n02.ib:1"),
        ("10.0.0.[1-2]:1 [::1]:[1-2]", "10.0.0.1:1 10.0.0.2:1 [::1]:1 [::1]:2"),
        ('"a:1, b:1"', "a:1 b:1"),
        ("localhost tcp://local:4", "localhost:6543 local:4"),
        (["a:1,b:1", Address("A", 1), ("::1", 2), ["c", 3]], "a:1 b:1 [::1]:2 c:3"),
        (Address("a", 1), "a:1"),
        (("a", "b"), "a:6543 b:6543"),
    ],
)
def test_forms(spec, expected):
    assert named(parse_workers(spec)) == expected


def test_local():
    assert parse_workers("local") == WorkerList((), Local(None), ())
    assert parse_workers("local:4,a:1,LOCAL:4") == WorkerList((Address("a", 1),), Local(4), ())
    assert len({parse_workers("local a"), parse_workers(iter(["A", "local"]))}) == 1


def test_variable_is_read_only_when_nothing_is_passed(monkeypatch):
    monkeypatch.delenv("RPCLOADER_WORKERS", raising=False)
    assert parse_workers(None) is None
    monkeypatch.setenv("RPCLOADER_WORKERS", "a:1")
    assert named(parse_workers(None)) == "a:1"
    assert named(parse_workers("b:1")) == "b:1"
    monkeypatch.setenv("RPCLOADER_WORKERS", "")
    with pytest.raises(ValueError, match=r"\$RPCLOADER_WORKERS is empty"):
        parse_workers(None)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], "is empty"),
        (" , ", "is empty"),
        ("a:", "'a:': the port must be a number"),
        ("a:0", "from 1 to 65535"),
        ([("a", 65536)], "from 1 to 65535"),
        (":1", "not a host name"),
        ("a 6543", "'6543'.*joined to its host"),
        ("010.0.0.1", "IPv4"),
        ("::1", r"\[::1\]:port"),
        ("[::g]:1", "not an IPv6 address"),
        ("http://a", "only schemes are tcp"),
        ("/etc/hostfile", "@PATH"),
        (Path("hosts"), "'@hosts'"),
        ("@", "right after the @"),
        ("n[1-", "not a host name"),
        ("n[]", "numbers and ranges"),
        ("n[a-c]", "numbers and ranges"),
        ("n[4-1]", "backwards; write 1-4"),
        ("n[0-999999999999999999]", "limit of 4096"),
        ("a[1-999]b[1-999]c[1-999]d[1-999]", "limit of 4096"),
        ("a[1-4096] b", "'b'.*limit of 4096"),
        ("local:0", "from 1 to 4096"),
        ("local:2 local:3", "keep one"),
        (4, "bad entry 4"),
        ([None], "bad entry None"),
    ],
)
def test_bad_entries_say_what_to_write(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_workers(spec)


def test_largest_range_is_accepted():
    assert len(parse_workers(f"n[1-{MAX_NODES}]").addresses) == MAX_NODES


@seeded
@given(st.ip_addresses(v=4).map(str) | st.ip_addresses(v=6).map(str), st.integers(1, 65535))
def test_printed_address_reads_back(host, port):
    address = Address(host, port)
    assert parse_workers(str(address)).addresses == (address,)
    assert parse_workers(f" {address}\n").addresses == (address,)


@seeded
@given(st.lists(st.sampled_from([*"aB019[]-,:. '#\0\xb2", "tcp://", "slots="]), max_size=12))
def test_any_text_gives_usable_addresses_or_names_the_fault(pieces):
    try:
        workers = parse_workers("".join(pieces))
    except ValueError as error:
        assert str(error).startswith(("workers: bad entry", "workers is empty"))
    else:
        assert parse_workers(named(workers)) == workers


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(HOSTS.encode(), id="clean"),
        pytest.param(HOSTS.replace("\n", "\r\n").encode("utf-8-sig"), id="bom and crlf"),
        pytest.param(HOSTS.replace("\n", "\r").encode(), id="cr"),
        pytest.param(HOSTS.encode("utf-8-sig") * 2, id="concatenated"),
        pytest.param(("\ufeff" + HOSTS).encode("utf-16-le"), id="utf-16-le"),
        pytest.param(("\ufeff" + HOSTS).encode("utf-16-be"), id="utf-16-be"),
        pytest.param(HOSTS.replace(" ", "\xa0").encode("cp1252"), id="cp1252"),
        pytest.param(HOSTS.replace("\n", "\u200b,\xa0\n\t").encode(), id="unseen spaces"),
        pytest.param(HOSTS.upper().encode(), id="upper case"),
        pytest.param(HOSTS.replace("max_slots=", "max-slots = ").encode(), id="max-slots"),
        pytest.param(HOSTS.replace("  # the", "#the").encode(), id="tight comment"),
        pytest.param(HOSTS.replace("[::1]:7002", "\u201c[::1]:7002\u201d").encode(), id="quotes"),
    ],
)
def test_host_file_as_people_save_it(tmp_path, content):
    path = tmp_path / "hosts"
    path.write_bytes(content)
    assert named(read_host_file(path)) == HOSTS_NAMED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# one\r\n\r\na\r\nb:x\r\n", "hosts, line 4: bad entry 'b:x'"),
        (b"a slots=4b\n", "line 1: bad entry 'slots=4b'"),
        (b"# nobody\n", "hosts is empty"),
        ("a\n".encode("utf-16-le"), "save it as UTF-8"),
        (b"a\n" * MAX_HOST_FILE_BYTES, "too large"),
    ],
    ids=["bad port", "bad slots", "empty", "utf-16 without bom", "huge"],
)
def test_bad_host_file(tmp_path, content, message):
    path = tmp_path / "hosts"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        parse_workers(["other", f"@{path}"])


def test_host_file_must_be_a_regular_file(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        read_host_file(tmp_path / "hosts")
    os.mkfifo(tmp_path / "hosts")
    with pytest.raises(ValueError, match="not a regular file"):
        read_host_file(tmp_path / "hosts")


def test_folders_and_missing_paths_are_followed_later(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pool").mkdir()
    assert parse_workers("@pool,@later @./pool/").folders == (tmp_path / "pool", tmp_path / "later")


@pytest.mark.parametrize("spec", [["@/my pool"], '@"/my pool"', "'@/my pool' a"])
def test_path_with_a_space(spec):
    assert parse_workers(spec).folders == (Path("/my pool"),)


def test_included_paths_start_from_the_including_file(tmp_path):
    (tmp_path / "all").write_text("a:1\n@rack\n@rack\n@pool\nlocal:2\n")
    (tmp_path / "rack").write_text("b:1\n")
    assert read_host_file(tmp_path / "all") == WorkerList(
        (Address("a", 1), Address("b", 1)), Local(2), (tmp_path / "pool",)
    )


def test_file_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "first").write_text("@second\n")
    (tmp_path / "second").write_text("a\n@alias\n")
    (tmp_path / "alias").symlink_to("first")
    with pytest.raises(ValueError, match=r"second, line 2: .* includes itself"):
        read_host_file(tmp_path / "first")


@pytest.mark.parametrize("name", ["my data/pool", "my pool", "a b c/d e"])
def test_a_path_may_have_spaces_without_quotes(tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / "hosts").write_text(f"@{name}  # the pool\nnode3")
    for text, more in (
        ("", []),
        (" node1 tcp://node2:1", ["node1", "node2"]),
        (",node1", ["node1"]),
    ):
        found = parse_workers(f"@{tmp_path}/{name}{text}")
        assert (found.folders, [a.host for a in found.addresses]) == ((tmp_path / name,), more)
    assert parse_workers(f"@{tmp_path}/hosts").folders == (tmp_path / name,)
    assert parse_workers(f"@{tmp_path}/not yet/pool").folders == (tmp_path / "not yet/pool",)


def test_dns_names_are_kept_apart_and_can_be_written_back():
    found = parse_workers("a, dns://Nodes.ml.svc:7000 DNS:///other")
    assert found.dns_names == (Address("nodes.ml.svc", 7000), Address("other", 6543))
    assert parse_workers(found.entries()) == found and found.may_grow


def test_ssh_hosts_keep_their_user_port_and_spelling(tmp_path):
    (tmp_path / "my hosts").write_text("Box1  # the old one\r\nssh://me@[::1]:2222/\r\n")
    found = parse_logins(["me@corp@gpu[1-2]; box1", f"@{tmp_path}/my hosts", "10.0.0.1:22"])
    assert found == (
        Login("me@corp", "gpu1", 0),
        Login("me@corp", "gpu2", 0),
        Login("", "box1", 0),
        Login("me", "::1", 2222),
        Login("", "10.0.0.1", 22),
    )
    assert parse_logins(map(str, found)) == found


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("", "none is named"),
        (None, "bad entry None"),
        ("ssh -p 2222 box", "a port is written host:2222"),
        ("-oProxyCommand=id", "belong in its config"),
        ("me@-oProxyCommand", "not a host name"),
        ("$(id)@box", "write host, user@host"),
        ("box`id`", "not a host name"),
        ("box:/data", "write host, user@host"),
        ("box:0", "from 1 to 65535"),
        ("box 2222", "a port is joined to its host"),
        ("box,local", "--workers"),
        ("@missing", "not a host file"),
    ],
)
def test_mistakes_in_ssh_hosts(hosts, message):
    with pytest.raises(ValueError, match=f"the ssh hosts: .*{message}"):
        parse_logins(hosts)
