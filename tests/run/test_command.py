"""`rpcloader run`, as a process."""

import os
import signal
import subprocess
import sys
import venv

import pytest

from tests.run.helpers import RUN, finished, said
from tests.scripts import write_files

TRAIN = """
    import os
    from torch.utils.data import DataLoader

    class Where:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            inner = DataLoader(range(1), collate_fn=lambda _: os.getpid())
            token = os.environ["token".upper()]  # A name that the code doesn't spell out.
            return os.environ["NODE_NAME"], token, [*inner] == [os.getpid()]

    loader = DataLoader(Where(), None)
    print({tuple(sample) for sample in loader}, loader._rpcloader.options.seeding)
"""


def test_a_shell_script_that_changes_folder_is_served_with_its_options(node, tmp_path):
    write_files(tmp_path, {"code/train.py": TRAIN, "my hosts": node})
    script = f"{sys.executable} -c pass && cd code && {sys.executable} -m train; exit 3"
    options = ["--workers", "@my hosts", "--all-loaders", "--env", "TOK*", "--seeding", "sample"]
    command = [*RUN, *options, "--", "sh", "-c", script]
    result = finished(command, tmp_path, env={**os.environ, "TOKEN": "secret"})
    assert (result.returncode, result.stdout) == (3, "{('a', 'secret', True)} sample\n"), (
        result.stderr
    )
    serving, summary = said(result)
    assert serving.endswith(f"DataLoader(Where of 4) from {node}") and "4 samples" in summary


def test_flags_reach_the_pool_and_the_loader(node, tmp_path):
    script = """
        import os
        from torch.utils.data import DataLoader

        def where(_):
            return os.environ["NODE_NAME"]

        loader = DataLoader(range(1), num_workers=1, collate_fn=where)
        print(*loader, (given := loader._rpcloader.options).lookahead, given.trust_state)
        pool = given.workers.connections.options
        print(pool.encrypt, pool.max_message_bytes)
    """
    write_files(tmp_path, {"train.py": script})
    flags = "--per-node NODE_NAME --no-verify --no-encrypt --max-message-bytes 1M --lookahead 0"
    command = [*RUN, "--workers", node, *flags.split(), "--trust-state", sys.executable, "train.py"]
    result = finished(command, tmp_path, env={**os.environ, "NODE_NAME": "trainer"})
    assert result.stdout == f"a 0 True\nFalse {1 << 20}\n", result.stderr


def test_advice_names_flags_and_a_killed_trainer_leaves_its_summary(node, tmp_path):
    script = """
        import os, signal, sys, rpcloader
        from torch.utils.data import DataLoader

        def collate(samples):
            return os.environ["PREPARED"]

        list(DataLoader(range(3)))
        print("the first loader has ended", file=sys.stderr, flush=True)
        print(*DataLoader(range(2), 2, num_workers=1, collate_fn=collate), flush=True)
        print(*rpcloader.RemoteDataLoader(range(4), 4, collate_fn=collate), flush=True)
        print(rpcloader.DatasetMismatchError("pass WorkerPool(verify=False)."), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    prepare = "import os\ndef node():\n    os.environ['PREPARED'] = 'yes'\n"
    write_files(tmp_path, {"train.py": script, "prepare.py": prepare})
    flags = ["--workers", node, "--setup", "prepare:node", "--skip-errors", "1"]
    result = finished([*RUN, *flags, sys.executable, "train.py"], tmp_path)
    assert result.stdout == "yes\nyes\npass --no-verify.\n", result.stderr
    assert result.returncode == -signal.SIGTERM
    named, ended, *_ = result.stderr.splitlines()
    assert named.endswith("To serve it, pass --all-loaders.") and "has ended" in ended
    plain, own, local = said(result)[-3:]
    assert "DataLoader(range of 2): 2 samples" in plain and "stayed on this machine" in local
    assert "RemoteDataLoader(range of 4): 4 samples" in own


def test_a_module_edited_since_its_import_is_left_to_torchs_workers(node, tmp_path):
    script = """
        from pathlib import Path
        from torch.utils.data import DataLoader
        import labels

        Path("labels.py").write_text("def collate(batch):\\n    return batch[0] + 2000\\n")
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        print(*DataLoader(range(3), collate_fn=labels.collate, **options))
    """
    labels = "def collate(batch):\n    return batch[0] + 10\n"
    write_files(tmp_path, {"train.py": script, "labels.py": labels})
    result = finished([*RUN, "--workers", node, sys.executable, "train.py"], tmp_path)
    assert result.stdout == "10 11 12\n" and "has been edited" in result.stderr, result.stderr


def test_a_process_without_torch_keeps_its_streams_its_path_and_its_sitecustomize(tmp_path):
    write_files(tmp_path, {"site/sitecustomize.py": "MINE = 1"})
    code = (
        "import sys, sitecustomize as s; print(input(), s.MINE, 'torch' in sys.modules, sys.path)"
    )
    command, env = [sys.executable, "-c", code], {**os.environ, "PYTHONPATH": "site"}
    plain = finished(command, tmp_path, env=env, input="hello")
    result = finished([*RUN, *command], tmp_path, env=env, input="hello")
    assert result.stdout == plain.stdout and plain.stdout.startswith("hello 1 False")
    assert result.stderr.startswith("rpcloader: no loader was served")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    command = [*RUN, "--", "sh", "-c", "echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == -number


def test_an_interpreter_without_rpcloader_says_so_and_runs(tmp_path):
    venv.create(tmp_path / "other")
    command = [*RUN, tmp_path / "other/bin/python", "-c", "print(1)"]
    result = finished(command, tmp_path, env={**os.environ, "PYTHONPATH": ""})
    assert result.stdout == "1\n" and "other/bin/python can't import rpcloader" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "run needs a command"),
        (["--", "no-such-program"], "can't run 'no-such-program'"),
        (["--workers", "a:b:c", "true"], "too many colons"),
        (["--env", "A=1", "true"], "give its name alone"),
        (["--lookahead", "many", "true"], "not a whole number"),
        (["--max-message-bytes", "big", "true"], "not a size"),
        (["--setup", "prepare", "true"], "write module:function"),
        (["--node-timeout", "0", "true"], "node_timeout must be"),
        (["--workers", "a", "--min-nodes", "2", "true"], "names only 1"),
        (["--seeding", "epoch", "true"], "invalid choice"),
        (["--slurm", "-p cpu", "true"], "--slurm and --max-nodes go together"),
        (["--slurm", "--array=1-4", "--max-nodes", "2", "--", "true"], "each job is one node"),
        (["--slurm", "-p cpu", "--max-nodes", "2", "true"], "--slurm needs sbatch"),
        (["--sync", "data", "true"], "--sync goes with --ssh"),
        (["--ssh", "a", "--wrap", "env", "true"], "--wrap goes with --slurm"),
        (["--ssh", "a", "--slurm", "", "true"], "not allowed with"),
        (["--ssh", "a", "--sync", "dta", "true"], "no file or folder"),
        (["--ssh", "a", "--launcher-flags", "--wrkers=2", "--", "true"], "bad launcher flags"),
        (["--ssh", "a", "true"], "need ssh on this machine's PATH"),
    ],
)
def test_mistakes(tmp_path, words, message):
    result = finished([*RUN, *words], tmp_path, env={**os.environ, "PATH": str(tmp_path)})
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
