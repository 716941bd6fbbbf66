"""Gets the kernels compiled in the background, once for each kind of machine, and calls them.

Until they are there, and wherever they can't be had, the libraries' own code runs.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib
import importlib.util
import logging
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("kernels.py")
# These are the launcher's own. A dataset's processes are later given the trainer's variables.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rpcloader")
_NICENESS = 5

_WHOLE, _REAL = ctypes.c_int64, ctypes.c_double
# The arguments of each kernel. An address is passed as a whole number.
_ARGUMENTS: dict[str, list[Any]] = {
    "weigh": [*[_WHOLE] * 3, *[_REAL] * 3, *[_WHOLE] * 4],
    "down": [_WHOLE] * 7,
    "split": [_WHOLE] * 3,
    **{f"across{size}": [_WHOLE] * 14 for size in (1, 4)},
    **{f"look_up{size}": [_WHOLE] * 6 for size in (1, 2, 4)},
    **{f"differs{size}": [_WHOLE] * 6 for size in (2, 4)},
}

# The loaded kernels by name. It is empty until all of them are there.
kernels: dict[str, Any] = {}
# LLVM frees the code with its engine.
_engines: list[object] = []
_has_tried_compiling = _has_given_up = False


@functools.cache
def object_file() -> Path | None:
    """Where this machine's compiled kernels belong, or None if it can't have them."""
    # On other processors a C compiler may fuse Pillow's multiplications and additions. That would
    # change a rare weight, which no sample of images could be trusted to show.
    is_supported = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if not (is_supported and importlib.util.find_spec("numba")):
        return None
    # Machines that share a home folder may have processors with other instructions.
    with open("/proc/cpuinfo", "rb") as processors:
        flags = next((line for line in processors if line.startswith(b"flags")), b"")
    digest = hashlib.sha256(flags + _SOURCE.read_bytes())
    return _FOLDER / f"kernels-{digest.hexdigest()[:32]}.o"


def is_ready(may_compile: bool = True) -> bool:
    """Loads the kernels if they have been compiled, and otherwise may start on that."""
    global _has_given_up
    if not (kernels or _has_given_up):
        try:
            if (path := object_file()) and (code := _read(path)):
                _load(code)
            elif path and may_compile and not _has_tried_compiling:
                _start_compiling(path)
        except (OSError, ImportError, RuntimeError) as error:
            _has_given_up = True
            logger.warning(
                "images are resized and normalised at the usual speed, as this node can't set up "
                "its kernels: %s. They need numba, and $XDG_CACHE_HOME or ~/.cache to write to.",
                error,
            )
    return bool(kernels)


def compile_now() -> None:
    """Waits for the kernels, for a test or a measurement that needs them from its first batch."""
    if (path := object_file()) and not path.exists():
        _FOLDER.mkdir(0o700, parents=True, exist_ok=True)
        subprocess.run(_compile_command(path), check=True)


def _compile_command(path: Path) -> list[str]:
    return [sys.executable, str(_SOURCE), str(path)]


def _start_compiling(path: Path) -> None:
    global _has_tried_compiling
    _has_tried_compiling = True
    if not _FOLDER.is_absolute():
        raise FileNotFoundError(f"{_FOLDER} is not an absolute path")
    _FOLDER.mkdir(0o700, parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # Another process is compiling them.
        # The compiler holds the lock as its input, and ends with this process's group.
        compiler = subprocess.Popen(_compile_command(path), stdin=lock, env=_ENVIRONMENT)
    os.setpriority(os.PRIO_PROCESS, compiler.pid, max(_NICENESS, os.nice(0)))
    _engines.append(compiler)


def _read(path: Path) -> bytes | None:
    """None if the file is missing or damaged. LLVM would end the process over a damaged one."""
    if not path.exists():
        return None
    if path.stat().st_uid != os.geteuid():
        raise PermissionError(f"{path} is code, and belongs to another user")
    data = path.read_bytes()
    code, digest = data[:-32], data[-32:]
    return code if hashlib.sha256(code).digest() == digest else None


def _load(code: bytes) -> None:
    llvm = importlib.import_module("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    kernels.update(
        {
            name: ctypes.CFUNCTYPE(_WHOLE, *kinds)(engine.get_function_address(f"rpcloader_{name}"))
            for name, kinds in _ARGUMENTS.items()
        }
    )


class Scratch(threading.local):
    """Memory for one purpose, which each thread uses again, so that it stays in the CPU's cache."""

    # Beyond this much, holding on to the memory would cost a node more than fresh pages do.
    _MAX_KEPT_BYTES = 16 << 20

    def __init__(self) -> None:
        self._kept = Block(0)

    def block(self, size: int) -> "Block":
        """At least `size` bytes, which are the caller's until this thread asks again."""
        if size <= len(self._kept.data):
            return self._kept
        block = Block(size)
        if size <= self._MAX_KEPT_BYTES:
            self._kept = block
        return block


class Block:
    """Bytes with their address, which NumPy is slow to tell. They start at a cache line."""

    def __init__(self, size: int) -> None:
        padded = np.empty(size + 64, np.uint8)
        start: int = padded.__array_interface__["data"][0]
        self.data, self.address = padded[-start % 64 :][:size], start + -start % 64
