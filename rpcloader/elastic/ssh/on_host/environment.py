"""Makes a virtual environment with the trainer's packages, and keeps it for later runs."""

import contextlib
import hashlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from rpcloader.elastic.ssh.on_host.channel import AgentError, send
from rpcloader.system.text import quoted_end

# A host that sets one of these has been told where its packages come from.
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_TORCH_BACKEND")
_BUILD_FAILED = "Failed to build"


class HostEnvironment:
    """One set of requirements, installed with uv. The caller holds a lock on `folder`."""

    def __init__(self, root: Path, uv: str, requirements: dict[str, str]) -> None:
        """`requirements` has a line for uv, such as `numpy==2.1.0`, by each package's name."""
        self._uv, self._requirements = uv, requirements
        # Hosts of different kinds may share a home folder.
        kind = [platform.machine(), platform.libc_ver(), os.path.realpath(sys.executable)]
        name = hashlib.sha256(json.dumps([kind, sorted(requirements.values())]).encode())
        self.folder = root / "environments" / name.hexdigest()[:16]
        self.python = str(self.folder / "venv/bin/python")
        self._flags: list[str] = []

    def prepare(self) -> dict[str, str]:
        """Returns uv's words for each package that it can't install."""
        # The record is written last, so an environment without one was interrupted and never used.
        record = self.folder / "installed.json"
        if record.exists():
            self._flags, missing = json.loads(record.read_text())
            # The index may have been down. A failed build would only take as long to fail again.
            for name in [name for name, words in missing.items() if _BUILD_FAILED not in words]:
                del missing[name]
                missing |= self._install([name], UV_HTTP_RETRIES="0")
        else:
            send("say", f"installing {len(self._requirements)} packages")
            self._install_torch()
            missing = self._install([name for name in self._requirements if name != "torch"])
        draft = record.with_suffix(".draft")
        draft.write_text(json.dumps([self._flags, missing]))
        draft.replace(record)
        return dict(missing)

    def _install_torch(self) -> None:
        """Installs torch with its dependencies, which differ between its builds."""
        venv = self.folder / "venv"
        if venv.exists():
            shutil.rmtree(venv)
        if words := self._run("venv", "--no-project", f"--python={sys.executable}", str(venv)):
            raise AgentError(f"uv can't make an environment:\n{quoted_end(words)}")
        torch = self._requirements.get("torch", "")
        has_own_index = any(name in os.environ for name in _INDEX_VARIABLES)
        # The CPU build is a tenth of the size, but only PyTorch's own index has it.
        for flags in ([],) if has_own_index else (["--torch-backend=cpu"], []):
            self._flags = flags
            if not (words := self._pip_install([torch])):
                return
        raise AgentError(
            f"can't install {torch}. Give the host a way to a package index that has it, or name "
            f"an existing environment with --python. uv says:\n{quoted_end(words)}"
        )

    def _install(self, names: list[str], **variables: str) -> dict[str, str]:
        """uv installs all or nothing, so a list that fails is halved to find those at fault."""
        lines = [self._requirements[name] for name in names]
        # The list is complete, and need not be consistent: the trainer's own set may not be.
        words = self._pip_install(lines, "--no-deps", "--reinstall", **variables) if names else ""
        if not words:
            return {}
        if len(names) == 1:
            return {names[0]: words}
        half = len(names) // 2
        return self._install(names[:half]) | self._install(names[half:])

    def _pip_install(self, lines: list[str], *flags: str, **variables: str) -> str:
        command = ["pip", "install", f"--python={self.python}", *self._flags, *flags]
        return self._run(*command, "--", *lines, **variables)

    def _run(self, *arguments: str, **variables: str) -> str:
        """Returns uv's words if it fails, and nothing otherwise."""
        with subprocess.Popen(
            [self._uv, "--quiet", "--color=never", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
        ) as uv:
            try:
                words = uv.communicate()[0].decode(errors="replace").strip()
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(uv.pid, signal.SIGKILL)  # This ends uv's compilers too.
                raise
        return (words or f"exit code {uv.returncode}") if uv.returncode else ""
