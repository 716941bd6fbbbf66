from rpcloader.net.keys import load_key


def test_shows_the_path_and_fingerprint_and_nothing_secret(cli, key_file):
    key = load_key()
    code, out, err = cli("key")
    assert (code, err) == (0, "")
    assert out.split() == ["path", str(key_file), "fingerprint", key.fingerprint]


def test_makes_a_missing_key_and_says_so_once(cli, tmp_path):
    first, second = (cli("key", "--key-file", tmp_path / "key") for _ in range(2))
    assert load_key(tmp_path / "key", create=False).fingerprint in first.out
    assert "This key is new" in first.err
    assert (second.out, second.err) == (first.out, "")


def test_new_replaces_the_key(cli, tmp_path):
    old = load_key(tmp_path / "key")
    code, out, err = cli("key", "--new", "--key-file", old.path)
    new = load_key(old.path)
    assert code == 0 and new != old and new.fingerprint in out
    assert "restart the launchers" in err


def test_new_spares_a_file_that_is_no_key(cli, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    code, _, err = cli("key", "--new", "--key-file", tmp_path / "notes")
    assert code == 2 and "not an rpcloader key" in err
    assert (tmp_path / "notes").read_text() == "my notes"


def test_path_gives_scripts_the_exact_path(cli, tmp_path):
    path = tmp_path / "odd\u00a0name"
    assert cli("key", "--path", "--key-file", path).out == f"{path}\n"
