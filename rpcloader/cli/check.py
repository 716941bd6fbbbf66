"""`rpcloader check`: takes a trainer's steps to each node, and says which to fix."""

import enum
import socket
import statistics
import textwrap
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from rpcloader.cli.needs import Needs, Sighting, survey, survey_node
from rpcloader.cli.observer import Observer, Visit, library_warning, python_problem
from rpcloader.cli.targets import find_addresses
from rpcloader.cli.terminal import byte_rate
from rpcloader.errors import AuthenticationError, RpcLoaderError, VersionMismatchError
from rpcloader.net.addresses import Address, WorkerList
from rpcloader.net.dialer import Unreachable
from rpcloader.net.keys import Key
from rpcloader.system.text import counted, plain

_SLOW_ROUND_TRIP_S = 0.05
# A little under what gigabit Ethernet carries.
_SLOW_BYTES_PER_S = 100e6
_MAX_ROUND_TRIPS = 21
_MEASURE_FOR_S = 0.25
_LONG_DOWNLOAD_S = 0.5
_FIRST_DOWNLOAD_BYTES, _MAX_DOWNLOAD_BYTES = 256 << 10, 64 << 20
_LINE_WIDTH = 100


class Verdict(enum.Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    step: str
    verdict: Verdict
    text: str


def run(workers: WorkerList, key: Key, needs: Needs) -> bool:
    """Checks each node, prints the findings, and returns True if no step failed."""
    addresses, folder_problems = find_addresses(workers)
    failed = warned = 0
    own = survey(needs)

    def examine(observer: Observer, address: Address) -> list[Finding]:
        findings = _examine(observer, address)
        if own and all(finding.verdict is not Verdict.FAIL for finding in findings):
            findings += _judge_needs(needs, own, address, key)
        return findings

    with closing(Observer(key)) as observer:
        asked = [observer.in_background(examine, address) for address in addresses]
        examined = [future.result() for future in asked]
        for address, findings in zip(addresses, examined, strict=True):
            # Nodes are measured one at a time, or they would share this link and all look slow.
            if all(finding.verdict is not Verdict.FAIL for finding in findings):
                findings.extend(_measure(observer, address))
            print(plain(address), *map(_as_text, findings), sep="\n", end="\n\n", flush=True)
            verdicts = {finding.verdict for finding in findings}
            failed += Verdict.FAIL in verdicts
            warned += Verdict.WARN in verdicts and Verdict.FAIL not in verdicts
    for problem in folder_problems:
        print(plain(problem))
    warnings = f", {warned} with warnings" if warned else ""
    print(f"{len(addresses) - failed} of {counted(len(addresses), 'node')} passed{warnings}")
    return not (failed or folder_problems)


def _as_text(finding: Finding) -> str:
    start = f"  {finding.verdict.value:<4}  {finding.step:<11}  "
    return textwrap.fill(
        plain(finding.text),
        _LINE_WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _examine(observer: Observer, address: Address) -> list[Finding]:
    """Takes every step but the measurements, and stops at one that leaves no connection."""
    lookup = _look_up(address)
    if lookup.verdict is Verdict.FAIL:
        return [lookup]
    connected = Finding("connection", Verdict.OK, f"port {address.port} answers")
    key = Finding("key", Verdict.OK, f"fingerprint {observer.key.fingerprint}")
    try:
        with observer.visit(address, data_port=True) as visit:
            status = visit.status()
    except Unreachable as error:
        return [lookup, Finding("connection", Verdict.FAIL, str(error))]
    except AuthenticationError as error:
        return [lookup, connected, Finding("key", Verdict.FAIL, str(error))]
    except VersionMismatchError as error:
        return [lookup, connected, key, Finding("versions", Verdict.FAIL, str(error))]
    if status.draining:
        return [lookup, Finding("connection", Verdict.FAIL, "it is stopping; start it again")]
    return [lookup, connected, key, _judge_versions(visit, status.libraries), _judge_data(visit)]


def _look_up(address: Address) -> Finding:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        text = f"{error}; check the spelling, or use the node's IP address (--advertise sets it)"
        return Finding("name lookup", Verdict.FAIL, text)
    return Finding("name lookup", Verdict.OK, ", ".join(sorted({str(e[4][0]) for e in found})))


def _judge_versions(visit: Visit, libraries: dict[str, str]) -> Finding:
    welcome = visit.welcome
    if problem := python_problem(welcome):
        return Finding("versions", Verdict.FAIL, problem)
    if warning := library_warning(welcome, libraries):
        return Finding("versions", Verdict.WARN, warning)
    found = {"rpcloader": welcome.version, "Python": welcome.python, **libraries}
    text = ", ".join(f"{name} {version}" for name, version in found.items())
    if not libraries:
        return Finding("versions", Verdict.WARN, f"{text}; it is still loading torch, so ask again")
    return Finding("versions", Verdict.OK, text)


def _judge_data(visit: Visit) -> Finding:
    if not visit.data_problem:
        return Finding("data port", Verdict.OK, f"port {visit.welcome.data_port} answers")
    return Finding(
        "data port",
        Verdict.WARN,
        f"{visit.data_problem}. Batches will take the encrypted control connection, which is "
        "slower. Open that port (--data-port fixes its number), or pass "
        "WorkerPool(encrypt=True), which does without it and gives no warning.",
    )


def _judge_needs(needs: Needs, own: list[Sighting], address: Address, key: Key) -> list[Finding]:
    try:
        found = survey_node(needs, address, key)
    except RpcLoaderError as error:
        return [Finding(own[0].step, Verdict.FAIL, str(error))]
    findings = []
    for theirs, ours in zip(found, own, strict=True):
        verdict, text = Verdict.OK, f"{theirs.name}: {theirs.text}"
        if not theirs.is_found:
            remedy = "put it there" if theirs.step == "path" else "install it there"
            verdict, text = Verdict.FAIL, f"{text}; {remedy}"
        elif ours.is_found and ours.text != theirs.text:
            verdict, text = Verdict.WARN, f"{text}, but here {ours.text}"
        findings.append(Finding(theirs.step, verdict, text))
    return findings


def _measure(observer: Observer, address: Address) -> Iterator[Finding]:
    step = "round trip"
    try:
        with observer.visit(address, data_port=True) as visit:
            yield _round_trip(visit)
            step = "bandwidth"
            yield _bandwidth(visit)
    except (Unreachable, AuthenticationError, VersionMismatchError) as error:
        yield Finding(step, Verdict.FAIL, str(error))


def _time_download(visit: Visit, size: int) -> float:
    started_at = time.perf_counter()
    visit.download(size)
    return time.perf_counter() - started_at


def _round_trip(visit: Visit) -> Finding:
    times_s: list[float] = []
    while len(times_s) < 3 or (len(times_s) < _MAX_ROUND_TRIPS and sum(times_s) < _MEASURE_FOR_S):
        times_s.append(_time_download(visit, 1))
    median_s = statistics.median(times_s)
    text = f"{median_s * 1000:.2f} ms"
    if median_s <= _SLOW_ROUND_TRIP_S:
        return Finding("round trip", Verdict.OK, text)
    remedy = "every ds[i] waits this long. Use a nearer or less busy node, or read by a loader."
    return Finding("round trip", Verdict.WARN, f"{text}: {remedy}")


def _bandwidth(visit: Visit) -> Finding:
    """Starts with a small download, for slow links, and grows it until latency hardly counts."""
    size, spent_s, best = _FIRST_DOWNLOAD_BYTES, 0.0, 0.0
    while True:
        took_s = _time_download(visit, size)
        spent_s, best = spent_s + took_s, max(best, size / took_s)
        if (
            spent_s >= _MEASURE_FOR_S and size == _MAX_DOWNLOAD_BYTES
        ) or took_s >= _LONG_DOWNLOAD_S:
            break
        size = min(size * 4, _MAX_DOWNLOAD_BYTES)
    text = f"{byte_rate(best)}, encrypted"
    if best >= _SLOW_BYTES_PER_S:
        return Finding("bandwidth", Verdict.OK, text)
    remedy = (
        "this may hold training back. If the node has a faster network, use its address there "
        "(--advertise sets it); or send uint8 and convert it with device_transform."
    )
    return Finding("bandwidth", Verdict.WARN, f"{text}: {remedy}")
