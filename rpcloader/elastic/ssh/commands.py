"""The command lines of ssh and rsync. No user's text in them reaches a shell."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from rpcloader.net.addresses import Login
from rpcloader.system.text import split_words

_SSH_VARIABLE = "RPCLOADER_SSH"
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=12",
    # A user's settings for an interactive login would get in the way.
    "RequestTTY=no",
    "RemoteCommand=none",
)
# Runs the rest of its command line, with SIGTERM for it if its parent dies (PR_SET_PDEATHSIG).
_ENDS_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); "
    "os.getppid() == int(sys.argv[1]) and os.execvp(sys.argv[2], sys.argv[2:])"
)
_SCRIPT = Path(__file__).with_name("on_host") / "host.sh"


def check_tools() -> None:
    for tool in (_ssh_words()[0], "rsync"):
        if shutil.which(tool) is None:
            raise ValueError(f"ssh hosts need {tool} on this machine's PATH; install it")


def _ssh_words() -> tuple[str, ...]:
    given = os.environ.get(_SSH_VARIABLE, "")
    return split_words(given, f"${_SSH_VARIABLE}", "'ssh -i key'") or ("ssh",)


def _ssh_without_host(login: Login, forwards: bool = False) -> list[str]:
    command = [*_ssh_words(), *(f"-o{option}" for option in _OPTIONS)]
    command += [] if forwards else ["-oClearAllForwardings=yes"]
    command += ["-l", login.user] if login.user else []
    return command + (["-p", str(login.port)] if login.port else [])


def ssh(login: Login, *flags: str, run: str = "sh") -> list[str]:
    return [*_ssh_without_host(login, "-L" in flags), *flags, "--", login.host, run]


def script_that_calls(*words: str) -> str:
    """Returns host.sh and a call of one of its functions, for the stdin of `ssh(login)`."""
    return f"{_SCRIPT.read_text()}\n{shlex.join(words)}\n"


def rsync(login: Login, flags: list[str], sources: list[str], destination: str) -> list[str]:
    # rsync splits this command itself, and reads a doubled quote as one quote.
    shell = " ".join("'" + word.replace("'", "''") + "'" for word in _ssh_without_host(login))
    host = f"[{login.host}]" if ":" in login.host else login.host
    own = ["--protect-args", "--recursive", "--perms", f"--rsh={shell}"]
    tied = [sys.executable, "-I", "-S", "-c", _ENDS_WITH_PARENT, str(os.getpid())]
    return [*tied, "rsync", *own, *flags, "--", *sources, f"{host}:{destination}/"]
