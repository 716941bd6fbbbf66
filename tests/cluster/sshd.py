"""A real sshd on each of the sandbox's CPU hosts, for a user who is not root.

A host sees neither the trainer's home and data, nor its environment, nor this checkout. Its
packages come from an index on `login`.
"""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.cluster.sandbox import wait_for
from tests.nodes import ROOT

NODES = ("cpu1", "cpu2")
_USER_ID = 4242
_INDEX_PORT = 8080

# Its arguments: the host's own folder, the folder of torch's files, and the folders to hide.
_BOOT = """
mount -t tmpfs tmpfs /run
mkdir /run/sshd /run/own /run/torch
mount --bind "$1" /run/own
for part in "$2"/*; do
    mkdir "/run/torch/${part##*/}"
    mount --bind "$part" "/run/torch/${part##*/}"
done
mount --rbind /run/torch "$2"
shift 2
for hidden; do [ ! -d "$hidden" ] || mount -t tmpfs -o mode=700 tmpfs "$hidden"; done
mount -t tmpfs -o mode=755 tmpfs /home
mkdir /home/guest
mount --bind /run/own/home /home/guest
mount --bind /run/own/passwd /etc/passwd
cd /
[ -z "$JAIL" ] || { mkdir "$JAIL"; mount --rbind / "$JAIL"; }
exec chroot "${JAIL:-/}" /usr/sbin/sshd -D -e -f /run/own/sshd_config
"""


class Ssh:
    """The hosts, and a trainer on `gpu1` that logs in to them as `guest`."""

    def __init__(self, sandbox, index, homes):
        """`homes` outlives a test, so that the hosts keep their environments as real ones would."""
        self._sandbox, self._folder, self._index = sandbox, sandbox.folder, index
        self._homes, self._servers = homes, {}
        for key in ("host_key", "user_key"):
            sandbox.run("login", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        host_key = (self._folder / "host_key.pub").read_text()
        (self._folder / "known_hosts").write_text(f"* {host_key}")
        config = self._folder / "ssh's config"
        config.write_text(
            f"IdentityFile {self._folder}/user_key\n"
            f"UserKnownHostsFile {self._folder}/known_hosts\n"
            "User guest\n"
            "Host Alias\nHostName cpu2\n"
            "Host behind\nHostName cpu2\nProxyJump cpu1\n"
        )
        self.command = ["ssh", "-F", str(config)]
        # ssh passes -F on to a jump through a shell, and doesn't quote it.
        self.plain_config = self._folder / "ssh_config"
        self.plain_config.symlink_to(config)
        sandbox.env["RPCLOADER_SSH"] = shlex.join(self.command)
        sandbox.env["PATH"] = f"{index.python.parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        # At a tenth, a host that is busy installing would miss its heartbeat.
        sandbox.env["RPCLOADER_POOL_TIME_SCALE"] = "0.25"
        serve = ["-u", "-m", "http.server", _INDEX_PORT, "--bind=10.77.0.1", "-d", index.wheels]
        self.index_server = sandbox.start("login", sys.executable, *serve)
        self.index_server.wait_for_output("Serving HTTP")

    def home(self, host):
        return self._homes / host / "home"

    def kept(self, host):
        return self.home(host) / ".cache/rpcloader/ssh"

    def boot(self, host, in_chroot=False, config=""):
        """`config` has more lines for sshd."""
        own = self._homes / host
        if not own.exists():
            self.home(host).mkdir(parents=True)
            subprocess.run(["chown", f"{_USER_ID}:{_USER_ID}", self.home(host)], check=True)
        for name in ("host_key", "user_key.pub"):
            subprocess.run(["cp", "-p", self._folder / name, own], check=True)
        guest = f"guest:*:{_USER_ID}:{_USER_ID}::/home/guest:/bin/sh\n"
        (own / "passwd").write_text(Path("/etc/passwd").read_text() + guest)
        (own / "sshd_config").write_text(
            f"{config}\n"
            "HostKey /run/own/host_key\n"
            "AuthorizedKeysFile /run/own/user_key.pub\n"
            f"SetEnv UV_DEFAULT_INDEX=http://10.77.0.1:{_INDEX_PORT}\n"
            "ListenAddress 0.0.0.0\n"
            "PidFile none\n"
            "StrictModes no\n"
            "AuthenticationMethods publickey\n"
        )
        hidden = [self._folder.parent, self._index.python.parents[1], ROOT, sys.prefix, Path.home()]
        # With process ids of its own, so that all that it has started ends with it.
        unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        arguments = ["sh", own, self._index.torch_files, *hidden]
        env = {"JAIL": "/run/jail" if in_chroot else ""}
        command = [*unshare, "sh", "-ec", _BOOT, *arguments]
        self._servers[host] = self._sandbox.start(host, *command, env=env)
        self._servers[host].wait_for_output("Server listening")

    def crash(self, host):
        self._servers.pop(host).kill()
        wait_for(lambda: not self.running(host))

    def running(self, host):
        """The command lines of what rpcloader has started there."""
        lines = self._sandbox.processes(host).values()
        ours = ("-m rpcloader", "rsync", "/uv ", "sshd: guest")
        return [line for line in lines if any(word in line for word in ours)]

    def assert_nothing_runs(self):
        wait_for(lambda: not any(map(self.running, (*NODES, "gpu1"))), 30)
        wait_for(lambda: not any(" ssh " in f" {c}" for c in self._trainers_commands()), 30)

    def _trainers_commands(self):
        return self._sandbox.processes("gpu1").values()

    def rpcloader(self, *arguments):
        return self._sandbox.attempt("gpu1", "python", "-m", "rpcloader", *arguments)

    def rpcloader_ok(self, *arguments):
        result = self.rpcloader(*arguments)
        assert result.returncode == 0, result.stderr
        return result
