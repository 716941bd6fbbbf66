"""SshPool, `rpcloader run --ssh` and `rpcloader ssh`, against a real sshd."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from rpcloader.elastic.ssh.on_host import view
from rpcloader.net.keys import load_key
from tests.cluster.index import Index
from tests.cluster.sandbox import manual_block, wait_for
from tests.cluster.sshd import NODES, Ssh
from tests.cluster.trainer import UNCHANGED
from tests.scripts import write_files

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

ONE_WORKER = ("--launcher-flags", "--workers 1")


@pytest.fixture(scope="module")
def index_root(requirements):
    # Not in pytest's own folder, which the hosts don't see.
    with tempfile.TemporaryDirectory(prefix="rpcloader-index-", dir="/tmp") as root:
        os.chmod(root, 0o755)
        yield Path(root)


@pytest.fixture(scope="module")
def index(index_root):
    return Index(index_root)


@pytest.fixture
def ssh(sandbox, index, tmp_path_factory):
    return Ssh(sandbox, index, tmp_path_factory.getbasetemp() / "hosts")


READS_FILES = """
    import os, socket, subprocess, sys, torch, decoder

    class Files(torch.utils.data.Dataset):
        absolute = os.path.abspath("data/a")

        def __len__(self):
            return 1

        def __getitem__(self, _):
            # `cat` stands for native code.
            paths = [self.absolute, "../it's $HOME; *", "data/link", os.path.expanduser("~/far/c")]
            texts = subprocess.check_output(["cat", *paths], text=True)
            return texts, sorted(os.listdir("data")), decoder.VERSION

    sign = lambda samples: (*samples[0], f"{socket.gethostname()} {os.getpid()}")
    print(*torch.utils.data.DataLoader(Files(), num_workers=1, collate_fn=sign))
"""


def test_an_unedited_program_gets_its_environment_and_data_and_only_changes_later(sandbox, ssh):
    files = {"project/train.py": READS_FILES, "project/data/a": "1", "project/data/old": ""}
    write_files(sandbox.folder, files | {"it's $HOME; *": "2", "outside": "3", "far/c": "4"})
    (sandbox.folder / "project/data/link").symlink_to(sandbox.folder / "outside")
    (sandbox.folder / "project/data/large").write_bytes(bytes(3_000_000))
    ssh.boot("cpu1")
    (ssh.home("cpu1") / "far").mkdir()
    (ssh.home("cpu1") / "far/c").write_text("the host's own")
    for path in (sandbox.folder, sandbox.env["PYTHONPATH"] + "/rpcloader"):
        assert sandbox.attempt("gpu1", *ssh.command, "cpu1", "ls", path).returncode

    def train():
        sync = ["--sync", "data/", "--sync", "../it's $HOME; *", "--sync", "~/far"]
        run = ["python", "-m", "rpcloader", "run", "--ssh", "guest@cpu1:22", *sync, *ONE_WORKER]
        result = sandbox.attempt("gpu1", "env", "-C", "project", *run, "--", "python", "train.py")
        assert result.returncode == 0, result.stderr
        ssh.assert_nothing_runs()
        return re.sub(r" \d+'", "'", result.stdout.strip()), result.stderr

    output, said = train()
    assert output == "('1234', ['a', 'large', 'link', 'old'], 1.0, 'cpu1')", said
    assert "installing" in said and "copying 3.0 MB of" in said
    assert "guest@cpu1:22: can't install in-house==1.0, which matters only if" in said

    (sandbox.folder / "project/data/a").write_text("5")
    (sandbox.folder / "project/data/old").unlink()
    requests = len(ssh.index_server.output())
    output, said = train()
    assert output == "('5234', ['a', 'large', 'link'], 1.0, 'cpu1')", said
    assert "installing" not in said and re.findall(r"copying (.*) of", said) == ["1 B"]
    assert ".whl" not in ssh.index_server.output()[requests:]

    assert sorted(os.listdir(ssh.home("cpu1"))) == [".cache", "far"]
    assert os.listdir(ssh.home("cpu1") / ".cache") == ["rpcloader"]
    assert (ssh.home("cpu1") / "far/c").read_text() == "the host's own"
    key = load_key(sandbox.folder / ".config/rpcloader/key").path.read_text().split()[-1]
    assert sandbox.attempt("cpu1", "grep", "-rqF", key, ssh.kept("cpu1")).returncode == 1


def test_hosts_join_beside_local_and_one_that_reboots_is_started_again(sandbox, ssh, training):
    training.set_step(0.05)
    trainer = sandbox.start("gpu1", *training.command, "--ssh=cpu1,Alias", "--beside=local:1")
    training.wait_for_batches_from("gpu1")
    [warning] = training.wait_for(lambda: training.logged("cpu1: ssh can't log in"))
    assert "Connection refused" in warning
    for host in NODES:
        ssh.boot(host)
    training.wait_for(lambda: len(training.logged("connected to cpu")) == 2, 120)
    training.wait_for_batches_from(*NODES)

    ssh.crash("cpu1")
    training.wait_for(lambda: training.logged("cpu1: the connection was lost"))
    ssh.boot("cpu1")
    training.wait_for(lambda: len(training.logged("connected to cpu1")) == 2)
    training.wait_for_batches_from("cpu1")
    training.set_step(0)
    training.finish()
    assert trainer.wait() == 0
    training.assert_undisturbed()
    ssh.assert_nothing_runs()


@pytest.fixture
def firewall(sandbox):
    """Lets only ssh into cpu1."""
    rules = "tcp dport != 22 tcp flags syn / syn,ack iif eth0 reject with tcp reset"
    chain = f"chain in {{ type filter hook input priority 0; {rules}; }}"
    sandbox.run("cpu1", "nft", "-f", "-", stdin=f"table inet only_ssh {{\n{chain}\n}}\n")
    yield
    sandbox.run("cpu1", "nft", "delete", "table", "inet", "only_ssh")


def test_closed_ports_and_a_jump_host_take_a_tunnel_and_sigkill_leaves_nothing(
    sandbox, ssh, firewall, training
):
    sandbox.env["RPCLOADER_SSH"] = f"ssh -F {ssh.plain_config}"
    for host in NODES:
        ssh.boot(host)
    sandbox.start("gpu1", *training.command, "--ssh=cpu1 behind")
    training.wait_for(lambda: len(training.logged("connected to 127.")) == 2, 120)
    training.wait_for_batches_from(*NODES)
    assert not training.events("warning")  # The data port has a tunnel too.
    stream = training.stream()[:40]
    assert stream == training.undisturbed(1)[: len(stream)]
    [start] = training.events("start")
    manager = sandbox.pids("gpu1", "rpcloader.elastic.manager")
    sandbox.run("gpu1", "kill", "-KILL", start["pid"], *manager)
    ssh.assert_nothing_runs()


REWRITES_LABELS = """
    import pathlib, torch, rpcloader

    class Labels(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return pathlib.Path("data/labels").read_text()

    loader = torch.utils.data.DataLoader(Labels(), batch_size=None, num_workers=1)
    pathlib.Path("checkpoints").mkdir()
    for epoch in range(2):
        print(*loader, flush=True)
        pathlib.Path("train.log").write_text(f"epoch {epoch}")
        torch.save(epoch, f"checkpoints/{epoch}.pt")
    pathlib.Path("data/labels").write_text("new")
    try:
        print(next(iter(loader)))
    except rpcloader.DatasetMismatchError as error:
        print(error)
    # The very same order as that of the first pool, which is still open.
    with rpcloader.SshPool("cpu1", sync=".", launcher_flags="--workers 1") as pool:
        print(*rpcloader.RemoteDataLoader(Labels(), batch_size=None, workers=pool))
"""


def test_rewritten_labels_are_refused_until_a_new_pool_but_logs_are_no_fault(sandbox, ssh):
    files = {"train.py": REWRITES_LABELS, "data/labels": "old", "train.log": ""}
    write_files(sandbox.folder / "project", files)
    ssh.boot("cpu1")
    run = ["python", "-m", "rpcloader", "run", "--ssh=cpu1", "--sync=.", *ONE_WORKER]
    result = sandbox.attempt("gpu1", "env", "-C", "project", *run, "--", "python", "train.py")
    assert result.returncode == 0, result.stderr
    first, second, error, last = result.stdout.splitlines()
    assert (first, second, last) == ("old", "old", "new")
    assert error.startswith(f"{sandbox.folder}/project/data/labels has changed")
    ssh.assert_nothing_runs()


HOLDS_A_POOL = """
import sys, time, rpcloader
pool = rpcloader.SshPool("cpu1", sync=sys.argv[1:])
pool.connections.acquire()
time.sleep(200)
"""


def test_changed_data_is_reported_and_a_silent_trainers_launcher_stops(sandbox, ssh):
    write_files(sandbox.folder, {"data/labels": "old"})
    ssh.boot("cpu1")
    scale = {"RPCLOADER_POOL_TIME_SCALE": "0.1"}
    holder = sandbox.start("gpu1", "python", "-c", HOLDS_A_POOL, "data", env=scale)
    wait_for(lambda: sandbox.launchers("cpu1"), 120)
    assert "has changed" not in holder.output()
    (sandbox.folder / "data/labels").write_text("new")
    holder.wait_for_output("data/labels has changed since the pool started")
    [manager] = sandbox.pids("gpu1", "rpcloader.elastic.manager")
    [trainer] = (pid for pid, line in sandbox.processes("gpu1").items() if "SshPool" in line)
    sandbox.run("gpu1", "kill", "-STOP", trainer, manager)
    try:
        wait_for(lambda: not sandbox.pids("cpu1", "rpcloader"))
    finally:
        sandbox.run("gpu1", "kill", "-KILL", trainer, manager)
    ssh.assert_nothing_runs()


def test_an_interrupted_copy_ends_with_the_trainer_and_is_completed_before_use(sandbox, ssh):
    data = sandbox.folder / "data"
    write_files(sandbox.folder, {"slow/rsync": '#!/bin/sh\nexec /usr/bin/rsync $LIMIT "$@"\n'})
    (sandbox.folder / "slow/rsync").chmod(0o755)
    data.mkdir()
    (data / "large").write_bytes(os.urandom(20_000_000))
    ssh.boot("cpu1")
    ssh.rpcloader_ok("ssh", "start", "cpu1")  # So that the code is there, and only data is slow.
    ssh.rpcloader_ok("ssh", "stop", "cpu1")
    env = {"PATH": f"{sandbox.folder}/slow:{sandbox.env['PATH']}", "LIMIT": "--bwlimit=200"}
    command = ["python", "-m", "rpcloader", "ssh", "start", "cpu1", "--sync", "data"]
    sandbox.start("gpu1", *command, env=env).wait_for_output(r"copied \d+% of 20.0 MB")
    sandbox.run("gpu1", "kill", "-KILL", *sandbox.pids("gpu1", "rpcloader"))
    ssh.assert_nothing_runs()

    ssh.rpcloader_ok("ssh", "start", "cpu1", "--sync", "data")
    [copy] = [
        folder.parent / "0/large"
        for folder in ssh.kept("cpu1").glob("data/*/source")
        if folder.read_text() == str(data)
    ]
    assert copy.read_bytes() == (data / "large").read_bytes()
    assert os.listdir(copy.parent) == ["large"]
    ssh.rpcloader_ok("ssh", "stop", "cpu1")


def test_lasting_launchers_keep_their_own_data_until_stopped_and_clean_removes_all(sandbox, ssh):
    write_files(sandbox.folder, {"data/changed": "old", "data/same": "same"})
    ssh.boot("cpu2")
    start = ["ssh", "start", "Alias", "--sync", "data"]
    assert ssh.rpcloader_ok(*start).stdout == "cpu2:6543\n"
    again = ssh.rpcloader_ok(*start)
    assert again.stdout == "cpu2:6543\n" and "default is running already" in again.stderr
    assert "with another key" in ssh.rpcloader(*start, "--key-file=other").stderr
    assert "port 6543" in ssh.rpcloader(*start, "--name=second").stderr

    (sandbox.folder / "data/changed").write_text("newer")
    stale = ssh.rpcloader(*start)
    assert (stale.returncode, stale.stdout) == (1, "") and "with other data" in stale.stderr
    second = ssh.rpcloader_ok(*start, "--name=second", "--launcher-flags", "--port=0")
    assert "copying 5 B of" in second.stderr
    paths = ["--path=data/changed", "--import=decoder", "--import=in_house"]
    checked = ssh.rpcloader("check", "cpu2", second.stdout, *paths).stdout
    first_node, second_node, _ = checked.split("\n\n")
    assert re.search(r"warn +path +data/changed: a file of 3 bytes, but here .* 5", first_node)
    assert re.search(r"ok +path +data/changed: a file of 5 bytes", second_node)
    assert re.search(r"ok +import +decoder: decoder 1.0\n +FAIL +import +in_house", second_node)
    command = ["run", "--workers", "cpu2", "--", "python", "-c", UNCHANGED]
    assert ssh.rpcloader_ok(*command).stdout.startswith("made on cpu2 ")

    status = ssh.rpcloader_ok("ssh", "status", "Alias").stdout
    assert (
        "Alias: default is running: port 6543" in status and f"of {sandbox.folder}/data" in status
    )
    assert "is using it" in ssh.rpcloader("ssh", "clean", "Alias").stderr
    ssh.rpcloader_ok("ssh", "stop", "Alias")
    [frozen] = sandbox.launchers("cpu2")
    sandbox.run("cpu2", "kill", "-STOP", frozen)
    ssh.rpcloader_ok("ssh", "stop", "Alias", "--name=second")
    assert "default is not running" in ssh.rpcloader_ok("ssh", "stop", "Alias").stdout
    ssh.assert_nothing_runs()
    assert "removed it" in ssh.rpcloader_ok("ssh", "clean", "Alias").stdout
    assert not list((ssh.home("cpu2") / ".cache").iterdir())


def existing_python(ssh):
    """As a user would name an environment of their own on cpu1."""
    ssh.rpcloader_ok("ssh", "start", "cpu1")
    ssh.rpcloader_ok("ssh", "stop", "cpu1")
    [python] = ssh.kept("cpu1").glob("environments/*/venv/bin/python")
    return f"~/{python.relative_to(ssh.home('cpu1'))}"


def test_the_manuals_example_with_a_python_of_the_users_own(sandbox, ssh):
    write_files(sandbox.folder, {"data/a": ""})
    ssh.boot("cpu1")
    code = manual_block("SshPool", "ssh.md").replace("...", "print(len(labels))")
    code = code.replace('"box1,me@box2"', f'"cpu1", python={existing_python(ssh)!r}')
    code = "train_set = [(0.5, 1)] * 300\n" + code.replace(', workers="local"', "")
    ssh.index_server.kill()
    assert sandbox.run("gpu1", "python", "-c", code).split() == ["256", "44"]
    ssh.assert_nothing_runs()


@pytest.mark.parametrize("user", ["0", "4242"])
def test_a_copy_shows_at_any_path_and_the_host_stays_as_it_is(sandbox, user):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        os.chmod(root, 0o755)
        files = {"copy/a": "copied\n", "host/kept": "kept\n", "host/in the way": ""}
        write_files(Path(root), files | {"view.py": Path(view.__file__).read_text()})
        os.symlink("nowhere", f"{root}/host/dangling")
        folders = ["/new top/data", "/root/new/data", f"{root}/host/in the way/data"]
        copies = dict.fromkeys([*folders, f"{root}/host/dangling"], f"{root}/copy")
        plan = {"copies": copies | {"/new top/file": f"{root}/copy/a"}, "needed": []}
        reads = [*(f"{path}/a" for path in copies), "../file", f"{root}/host/kept"]
        python = ["setpriv", f"--reuid={user}", "/usr/bin/python3", f"{root}/view.py"]
        plan["folder"] = "/new top/work"
        output = sandbox.run("cpu1", *python, json.dumps(plan), "/bin/cat", *reads)
        assert output.split() == ["copied"] * 5 + ["kept"]
        assert sandbox.attempt("cpu1", "ls", "-d", *folders, *reads[:-1]).stdout == ""


def test_without_namespaces_only_relative_paths_are_served_and_only_where_safe(sandbox, ssh):
    write_files(sandbox.folder, {"data/a": "text"})
    # The kernel gives no user namespace to a process whose root has been changed.
    ssh.boot("cpu1", in_chroot=True)
    started = ssh.rpcloader_ok("ssh", "start", "cpu1", "--sync", "data")
    assert "no private mount namespace" in started.stderr
    checked = ssh.rpcloader("check", "cpu1", "--path=data/a", f"--path={sandbox.folder}/data/a")
    assert re.findall(r"(\w+) +path", checked.stdout) == ["ok", "FAIL"]
    ssh.rpcloader_ok("ssh", "stop", "cpu1")
    refused = ssh.rpcloader("ssh", "start", "cpu1", "--sync", "/etc/hosts")
    assert refused.returncode == 1 and "has its own /etc/hosts" in refused.stderr


def test_each_hosts_fault_is_named(sandbox, ssh, firewall):
    ssh.boot("cpu1", config="AllowTcpForwarding no")
    with (sandbox.folder / "huge").open("wb") as sparse:
        sparse.truncate(4 << 40)
    for flags, words in [
        (["--sync=huge"], "cpu1: the data needs 4.4 TB more there"),
        (["--sync=/home"], "would hide /home/guest/.cache/rpcloader/ssh"),
        (["--python=it's $(missing)"], "cpu1: it has no it's $(missing)"),
        (["--python=/bin/false"], "/bin/false is not Python 3."),
        (["--python=python3"], "ModuleNotFoundError"),
    ]:
        result = ssh.rpcloader("ssh", "start", "cpu1", *flags)
        assert (result.returncode, result.stdout) == (1, "") and words in result.stderr

    code = "import rpcloader; rpcloader.SshPool('cpu1, login').submit(int).result()"
    error = sandbox.attempt("gpu1", "python", "-c", code).stderr.partition("NodeUnavailable")[2]
    assert "no host can serve.\ncpu1: its ports are closed, and ssh can't forward them" in error
    assert "login: ssh can't log in" in error  # No sshd runs there.
    ssh.assert_nothing_runs()
