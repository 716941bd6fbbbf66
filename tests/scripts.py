"""Runs a user's script as a process of its own."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

from tests.preloaded import ALL_FRESH, PreloadedProcess


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@contextmanager
def running(folder, script, *args, fresh=False):
    """In a preloaded Python, unless `fresh`."""
    write_files(folder, {"train.py": script})
    fresh = fresh or ALL_FRESH
    python = [sys.executable, "-u", "-W", "error::ResourceWarning"] if fresh else ["script"]
    with (subprocess.Popen if fresh else PreloadedProcess)(
        [*python, "train.py", *map(str, args)],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, script, *args, fresh=False):
    """Its stdout. It must succeed, and be quiet on stderr."""
    with running(folder, script, *args, fresh=fresh) as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    return out
