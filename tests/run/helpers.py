import subprocess
import sys

RUN = [sys.executable, "-m", "rpcloader", "run"]


def finished(command, folder, **options):
    return subprocess.run(
        list(map(str, command)), cwd=folder, capture_output=True, text=True, **options
    )


def said(result):
    """What rpcloader printed."""
    return [line for line in result.stderr.splitlines() if line.startswith("rpcloader: ")]
