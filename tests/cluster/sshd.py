"""A real sshd on each of the sandbox's CPU hosts, with keys and home folders of its own."""

from tests.nodes import ROOT

NODES = ("cpu1", "cpu2")


class Ssh:
    def __init__(self, sandbox):
        self._sandbox, self._folder = sandbox, sandbox.folder
        for key in ("host_key", "user_key"):
            sandbox.run("login", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        host_key = (self._folder / "host_key.pub").read_text()
        (self._folder / "known_hosts").write_text(f"* {host_key}")
        (self._folder / "ssh_config").write_text(
            f"IdentityFile {self._folder}/user_key\n"
            f"UserKnownHostsFile {self._folder}/known_hosts\n"
            "Host alias\n"
            "HostName cpu2\n"
        )
        self.command = ["ssh", "-F", f"{self._folder}/ssh_config"]
        for server in [self._start_server(host) for host in NODES]:
            server.wait_for_output("Server listening")

    def home(self, host):
        return self._folder / f"home-{host}"

    def _start_server(self, host):
        self.home(host).mkdir()
        config = self._folder / f"sshd_config-{host}"
        config.write_text(
            f"HostKey {self._folder}/host_key\n"
            f"AuthorizedKeysFile {self._folder}/user_key.pub\n"
            f"SetEnv HOME={self.home(host)}\n"
            "ListenAddress 0.0.0.0\n"
            "PidFile none\n"
            "StrictModes no\n"
            "PermitUserRC no\n"
            "AuthenticationMethods publickey\n"
        )
        # sshd needs /run/sshd, which must not be made in the machine's own /run.
        script = 'mount -t tmpfs tmpfs /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f "$0"'
        return self._sandbox.start(host, "unshare", "--mount", "sh", "-ec", script, config)

    def pool(self, *arguments, on="gpu1"):
        env = {"RPCLOADER_SSH": " ".join(self.command)}
        return self._sandbox.attempt(on, ROOT / "launch/ssh-pool", *arguments, env=env)

    def pool_ok(self, *arguments, **options):
        result = self.pool(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def close(self):
        """Ends the launchers that a test has left, by the ids in the script's records."""
        for host in NODES:
            records = self.home(host).glob(".cache/rpcloader/*.pid")
            recorded = {int(pid) for record in records for pid in record.read_text().split()[:1]}
            for pid in recorded & self._sandbox.launchers(host):
                self._sandbox.run(host, "kill", "-KILL", pid)
