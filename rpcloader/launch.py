"""`python -m rpcloader.launch`: runs a data node."""

import signal

if __name__ == "__main__":
    # Schedulers send these signals to a whole job, and may do so before the imports below are done.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
    # Until the supervisor takes over there is nothing to clean up, so Ctrl-C needs no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import errno
import fcntl
import fnmatch
import ipaddress
import logging
import os
import socket
import string
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rpcloader.errors import RpcLoaderError
from rpcloader.net import discovery
from rpcloader.net.addresses import Address
from rpcloader.net.keys import load_key
from rpcloader.node.arguments import parse_arguments
from rpcloader.node.shared import posix
from rpcloader.node.supervisor import descriptors
from rpcloader.node.supervisor.main_loop import NodeOptions, Supervisor
from rpcloader.system import limits

if TYPE_CHECKING:
    from rpcloader.node.supervisor.prometheus import MetricsPort

logger = logging.getLogger("rpcloader.launch")

# Linux's request for an interface's IPv4 address, the size of its `ifreq`, and the address in it.
_SIOCGIFADDR, _IFREQ_BYTES, _IFREQ_ADDRESS = 0x8915, 40, slice(20, 24)


def _interface_address(pattern: str) -> str:
    """Returns the IPv4 address of the first interface that matches `pattern` and has one."""
    names = [name for _, name in socket.if_nameindex()]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for name in fnmatch.filter(names, pattern):
            with suppress(OSError):  # This interface has no IPv4 address.
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(_IFREQ_BYTES, b"\0"))
                return socket.inet_ntoa(answer[_IFREQ_ADDRESS])
    raise RpcLoaderError(
        f"{socket.gethostname()} has no interface {pattern!r} with an IPv4 address. Choose among "
        f"{', '.join(names)}, or give --host an address."
    )


def _cache_folder(given: Path | None) -> Path | None:
    """Expands this node's environment variables in --cache-dir.

    A node's own disk is often named by a variable, and a pool's flags pass through no shell.
    """
    if given is None:
        return None
    template = string.Template(str(given))
    try:
        return Path(template.substitute(os.environ))
    except (KeyError, ValueError) as error:
        raise RpcLoaderError(
            f"--cache-dir {given} names a variable that is not set on {socket.gethostname()}. "
            "Name another folder, or write $$ for a dollar sign."
        ) from error


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(
            address, family=family, backlog=1024, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise RpcLoaderError(
                f"port {port} on {host} is already in use. Stop what listens there, or choose "
                f"another with {flag} (0 picks a free one)."
            ) from error
        raise RpcLoaderError(
            f"can't listen on {Address(host, port)}: {error}. Give --host an address of this "
            f"machine, or 0.0.0.0 for all of them, and {flag} a port above 1023."
        ) from error


def _announce(arguments: argparse.Namespace, bound: Address) -> discovery.Announcer:
    everywhere = ipaddress.ip_address(bound.host).is_unspecified
    host = arguments.advertise or (socket.gethostname() if everywhere else bound.host)
    try:
        announcement = discovery.Announcement(arguments.announce, Address(host, bound.port))
    except (OSError, ValueError) as error:
        raise RpcLoaderError(
            f"can't announce this node in {arguments.announce}: {error}. --announce needs a "
            "folder that you can write to, and --advertise a host name or an address."
        ) from error
    return discovery.Announcer(announcement)


def _import_metrics() -> "type[MetricsPort]":
    try:
        from rpcloader.node.supervisor.prometheus import MetricsPort
    except ImportError as error:
        raise RpcLoaderError(
            f"--metrics-port needs prometheus-client ({error}). Install it with: "
            "pip install 'rpcloader[metrics]'"
        ) from error
    return MetricsPort


def _say_ready(line: str, ready_fd: int | None) -> None:
    # We bypass sys.stdout's buffer, where a line that failed to be written would fail again at
    # exit.
    try:
        if ready_fd is not None:
            with open(ready_fd, "w") as pipe:
                print(line, file=pipe)
        elif sys.stdout:
            os.write(sys.stdout.fileno(), f"{line}\n".encode())
    except OSError as error:
        logger.warning("can't print the ready line (%s): %s", error.strerror, line)


def _cache_bytes(asked: int | None) -> int:
    return limits.memory_limit() // 2 if asked is None else min(asked, limits.memory_limit())


def _serve(arguments: argparse.Namespace) -> None:
    serve_metrics = None if arguments.metrics_port is None else _import_metrics()
    limits.allow_many_descriptors()
    key = load_key(arguments.key_file)
    workers = arguments.workers or limits.usable_cpus()
    if workers > descriptors.max_workers():
        workers = descriptors.max_workers()
        logger.warning("the limit on open files allows only %d workers; raise `ulimit -n`", workers)
    options = NodeOptions(
        workers=workers,
        max_buffer_bytes=arguments.max_buffer_bytes or limits.memory_limit() // 4,
        max_message_bytes=arguments.max_message_bytes,
        idle_exit_s=arguments.idle_exit,
        owner_pid=arguments.owner,
        adapts=arguments.workers is None,
        cache_bytes=_cache_bytes(arguments.cache_bytes),
        cache_folder=_cache_folder(arguments.cache_dir),
    )
    if arguments.ready_fd is not None:
        os.set_inheritable(arguments.ready_fd, False)
    if arguments.interface:
        arguments.host = _interface_address(arguments.interface)
    control = _listen(arguments.host, arguments.port, "--port")
    data = _listen(arguments.host, arguments.data_port, "--data-port")
    bound = Address(*control.getsockname()[:2])
    details = f"data port {data.getsockname()[1]}, {options.workers} workers, key {key.fingerprint}"
    with ExitStack() as cleanup:
        if serve_metrics:
            scraped = _listen(arguments.host, arguments.metrics_port, "--metrics-port")
            metrics_address = Address(*cleanup.enter_context(scraped).getsockname()[:2])
            details += f", metrics port {metrics_address.port}"
        supervisor = Supervisor(options, key, control, data)
        if serve_metrics:
            supervisor.on_status = serve_metrics(supervisor.event_loop, scraped).update
        if arguments.announce:
            announcer = cleanup.enter_context(closing(_announce(arguments, bound)))
            supervisor.on_drain = announcer.withdraw_soon
        _say_ready(f"rpcloader listening on {bound} ({details})", arguments.ready_fd)
        logger.info("using the key in %s", key.path)
        if serve_metrics:
            logger.info("serving metrics on http://%s/metrics", metrics_address)
        if ipaddress.ip_address(bound.host).is_loopback:
            logger.info("only this machine can connect; add --host 0.0.0.0 to serve others")
        supervisor.run()


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    logging.basicConfig(
        level=arguments.log_level, format="%(asctime)s rpcloader %(levelname)s %(message)s"
    )
    try:
        _serve(arguments)
    except RpcLoaderError as error:
        print(f"rpcloader: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    exit_code = main()
    # Python drops its handlers as it exits, and a second TERM would then spoil a clean stop.
    for number in posix.JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(exit_code)
