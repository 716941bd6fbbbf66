"""`python -m rpcloader.elastic.providers.slurm_job FOLDER NAME`: what a SlurmPool's job runs.

It runs a launcher for as long as the manager in FOLDER is alive, and reports the address. So a job
whose manager was killed ends by itself, and one that starts too late starts no launcher.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from rpcloader.elastic import folder
from rpcloader.net.addresses import Address
from rpcloader.system import limits
from rpcloader.system.launcher_process import LauncherProcess

_CHECKS_PER_SILENCE = 12


class ManagerWatch:
    """Tells whether the job is still wanted. A brief failure of the folder does not end it."""

    def __init__(self, manager: Path, spec: folder.Spec, job: str) -> None:
        self._manager, self._spec = manager, spec
        self._clock = folder.Clock(manager / f"{job}.clock", spec.pace.silence_s)
        self._heard_at = time.monotonic()

    def is_wanted(self) -> bool:
        manager, pace = self._manager, self._spec.pace
        try:
            self._clock.tick(None)
            # A later pool of the same run has its manager in the same place.
            is_ours = folder.read(manager / "spec", folder.Spec)[0] == self._spec
            is_wanted = is_ours and folder.manager_is_alive(manager, self._clock, pace.silence_s)
        except FileNotFoundError:
            return False
        except OSError as error:
            # The log lies in that folder too, and `logging` survives a failed write.
            logging.warning("can't use the pool's folder: %s", error)
            return time.monotonic() < self._heard_at + pace.give_up_s
        self._heard_at = time.monotonic()
        return is_wanted

    def wait_for_beat(self) -> bool:
        """Whether the manager is alive, which only a change of its beat can show."""
        stamps = set()
        while self.is_wanted():
            with contextlib.suppress(OSError):  # `is_wanted` reports a folder that fails.
                stamps.add(folder.read(self._manager / "beat", folder.Process)[1])
            if len(stamps - {None}) > 1:
                return True
            time.sleep(self._spec.pace.beat_s / 4)
        return False


def main(manager: Path, job_name: str) -> int:
    job, spec = os.environ["SLURM_JOB_ID"], folder.read(manager / "spec", folder.Spec)[0]
    watch = ManagerWatch(manager, spec, job) if spec and spec.job_name == job_name else None
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if not (spec and watch and watch.wait_for_beat()):
        print("rpcloader: the trainer has ended, so there is nothing to serve", file=sys.stderr)
        return 0
    flags = ["--host=0.0.0.0", f"--key-file={spec.key_file}"]
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    if limits.usable_cpus() > cpus:  # This site doesn't bind jobs to their CPUs.
        flags.append(f"--workers={cpus}")
    started = LauncherProcess([*flags, *spec.launcher_flags])
    launcher, listening = started.process, started.wait_until_listening()
    # Some versions of SLURM signal only this process. A second TERM does the launcher no harm.
    signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())
    if listening is None:
        return launcher.wait() or 1
    address = manager / f"{job}.address"
    try:
        folder.write(address, Address(listening.host or socket.gethostname(), listening.port))
        while launcher.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(spec.pace.silence_s / _CHECKS_PER_SILENCE)
            if launcher.poll() is None and not watch.is_wanted():
                print("rpcloader: the trainer has ended, so this node stops", file=sys.stderr)
                launcher.terminate()
                launcher.wait()
    finally:
        address.unlink(missing_ok=True)
    return launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
