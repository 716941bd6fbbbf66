"""Submits the scripts in launch/ to the sandbox, and follows their jobs."""

import glob
import re

from tests.cluster.sandbox import wait_for
from tests.nodes import ROOT

# All that the tests edit in the scripts: the sandbox's nodes are small.
_RESOURCES = {
    r"--cpus-per-task=\d+": "--cpus-per-task=1",
    r"--mem=\w+": "--mem=1G",
    r"--nodes=4": "--nodes=2",
    r"--array=\S+": "--array=1-2",
}


class Slurm:
    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._jobs = []
        self._processes_before = sandbox.all_processes()
        self.announce_root = sandbox.folder / ".cache/rpcloader"

    def __call__(self, *command):
        return self._sandbox.run("login", *command)

    def sbatch(self, *arguments):
        self._jobs.append(self("sbatch", "--parsable", *arguments))
        return self._jobs[-1]

    def submit(self, script, *arguments, options=()):
        lines = (ROOT / "launch" / script).read_text().splitlines(keepends=True)
        for old, new in _RESOURCES.items():
            lines = [re.sub(old, new, s) if s.startswith("#SBATCH") else s for s in lines]
        (self._sandbox.folder / script).write_text("".join(lines))
        return self.sbatch(*options, script, *arguments)

    def field(self, job, name):
        """Of a job, an array task, or the first component of a heterogeneous job."""
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def wait_for_state(self, job, state):
        wait_for(lambda: self.field(job, "JobState") == state)

    def wait_for_end(self, job):
        """Returns its state and exit code."""
        wait_for(lambda: self.field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.field(job, "JobState"), int(self.field(job, "ExitCode").split(":")[0])

    def wait_for_restart(self, job):
        def restarted():
            # Without this, a requeued job can stay pending on an idle cluster.
            self("scontrol", "update", "partition=cpu", "state=up")
            return self.field(job, "Restarts") == "1" and self.field(job, "JobState") == "RUNNING"

        wait_for(restarted)

    def pool_jobs(self, states="PENDING,RUNNING"):
        """The name of each job that a SlurmPool has submitted in this test, by its id."""
        listing = self("squeue", "--noheader", f"--states={states}", "--format=%A %j %Z")
        rows = (line.split() for line in listing.splitlines())
        ours = (row for row in rows if row[2] == str(self._sandbox.folder))
        return {job: name for job, name, _ in ours if name.startswith("rpcloader-")}

    def take_cpu_nodes(self):
        job = self.sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 120")
        self.wait_for_state(job, "RUNNING")
        return job

    def output(self, job):
        path = self._sandbox.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def announced(self):
        return sorted(name.split("_")[0] for name in self._names("*/*"))

    def announced_by_pools(self):
        return self._names("*/nodes/*")

    def _names(self, pattern):
        """Not with pathlib's glob, which fails if a job removes its folder meanwhile."""
        return [path.rpartition("/")[2] for path in glob.glob(pattern, root_dir=self.announce_root)]

    def assert_nothing_left(self):
        wait_for(lambda: not self("squeue", "--noheader"), 30)
        wait_for(lambda: self._sandbox.all_processes() <= self._processes_before, 10)
        assert not list(self.announce_root.glob("*"))

    def close(self):
        self._sandbox.close()  # First, or a pool would replace its jobs.
        if jobs := [*self._jobs, *self.pool_jobs()]:
            self("scancel", "--quiet", *jobs)
        wait_for(lambda: not self("squeue", "--noheader"))
