"""Reads the ways to name nodes: addresses, ranges, `local`, host files, folders, DNS names."""

import codecs
import ipaddress
import itertools
import math
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rpcloader.stored_names import stable_name

DEFAULT_PORT = 6543
MAX_NODES = 4096
MAX_HOST_FILE_BYTES = 1024 * 1024
WORKERS_VARIABLE = "RPCLOADER_WORKERS"
INLINE = "inline"

# The most workers that one launcher runs.
MAX_WORKERS = 4096

_DNS = "dns://"
_FORMS = "host, host:port, [::1]:port, node[01-04,07]:port, local, local:4, @PATH or dns://NAME"
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
# Whatever this pattern doesn't match separates entries: white space, commas, semicolons and quotes.
_TOKEN = re.compile(
    rf"""
      \#.*                                          # a comment
    | (?:max[-_])?slots \s*=\s* [0-9]+ (?![^\s,;\#{_QUOTES}])  # MPI's count; launchers decide ours
    | (?P<entry>
        (?:@"|"@) [^"]* " | (?:@'|'@) [^']* '       # a quoted path
      | @ [^\s,]*
      | (?: \[ [^\[\]\#]* \] | [^\s,;\#{_QUOTES}] )+  # commas in brackets belong to a range
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LOCAL = re.compile(r"local(?::(.*))?", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*:[^\]]*)\]|(?P<host>[^:]*))(?::(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
_RANGE_GROUP = re.compile(r"\[([^\[\]:]*)\]")  # Brackets that hold a colon are an IPv6 address.
_RANGE_PART = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_USER = re.compile(r"\w[\w.@+\\-]*", re.ASCII)
_LOGIN_FORMS = "host, user@host, user@host:2222, box[1-4], or @PATH of a file of those"
_NUMBER = re.compile(r"[0-9]{1,9}")


@stable_name
class Address(NamedTuple):
    """Where a node listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Login(NamedTuple):
    """A host for ssh. An empty user or a port of 0 is left to ssh's own config."""

    user: str
    host: str
    port: int

    def __str__(self) -> str:
        host = str(Address(self.host, self.port)) if self.port else self.host
        return f"{self.user}@{host}" if self.user else host


@stable_name
class Local(NamedTuple):
    """A node on this machine. `workers` is None unless the user gave a number."""

    workers: int | None


@stable_name
@dataclass(frozen=True)
class WorkerList:
    """The nodes that a user named, and the folders where more may announce themselves."""

    addresses: tuple[Address, ...]
    local: Local | None
    folders: tuple[Path, ...]
    # With `inline` there is no node, and the trainer loads in its own process.
    inline: bool = False
    # Every address of each of these names is a node, which listens on the port given with the name.
    dns_names: tuple[Address, ...] = ()

    @property
    def may_grow(self) -> bool:
        return bool(self.folders or self.dns_names)

    def entries(self) -> list[str]:
        """Returns the list in the form that `workers` takes, with absolute paths."""
        if self.inline:
            return [INLINE]
        local = (
            [f"local:{self.local.workers}" if self.local.workers else "local"] if self.local else []
        )
        folders = [f"@{folder}" for folder in self.folders]
        names = [f"{_DNS}{name}" for name in self.dns_names]
        return [*map(str, self.addresses), *folders, *names, *local]


def parse_workers(spec: str | Iterable[str | tuple[str, int]] | None) -> WorkerList | None:
    """Parses `workers`, or else $RPCLOADER_WORKERS. Returns None if neither is given."""
    source = "workers"
    if spec is None:
        source, spec = f"${WORKERS_VARIABLE}", os.environ.get(WORKERS_VARIABLE)
        if spec is None:
            return None
    collector = _Collector()
    with _errors_prefixed(source):
        if isinstance(spec, str):
            collector.add_text(spec)
        elif _is_host_and_port(spec) or isinstance(spec, bytes) or not isinstance(spec, Iterable):
            collector.add_item(spec)
        else:
            for item in spec:
                collector.add_item(item)
    return collector.finish(source)


def parse_logins(spec: str | Iterable[str]) -> tuple[Login, ...]:
    """Parses a list of ssh hosts, which is written as `workers` is."""
    collector = _LoginCollector()
    with _errors_prefixed("the ssh hosts"):
        for item in [spec] if isinstance(spec, str) or not isinstance(spec, Iterable) else spec:
            if not isinstance(item, str):
                raise ValueError(f"bad entry {_shown(item)}: write {_LOGIN_FORMS}")
            (collector.add_text if item is spec else collector.add_item)(item)
        if not collector.logins:
            raise ValueError(f"none is named; write {_LOGIN_FORMS}")
    return tuple(collector.logins.values())


def read_host_file(path: str | os.PathLike[str]) -> WorkerList:
    """Reads a file of entries. A relative @PATH in it starts from the file's own folder."""
    absolute = Path(path).absolute()
    collector = _Collector()
    collector.add_file(absolute)
    return collector.finish(f"the host file {absolute}")


def checked_address(host: str, port: int) -> Address:
    """Checks an address and normalises its spelling, so that equal addresses compare equal."""
    if not 1 <= port <= 65535:
        raise ValueError(f"the port must be from 1 to 65535, not {port}")
    if ":" in host:
        try:
            return Address(str(ipaddress.IPv6Address(host.strip("[]"))), port)
        except ValueError:
            raise ValueError("not an IPv6 address; write one like [::1]:6543") from None
    # The resolver would take 6543, 10.1 or 010.0.0.1 for some other machine's address.
    if re.fullmatch(r"[0-9.]+", host):
        try:
            return Address(str(ipaddress.IPv4Address(host)), port)
        except ValueError:
            raise ValueError(
                "neither a host name nor an IPv4 address like 10.0.0.1; "
                "a port is joined to its host, as in node01:6543"
            ) from None
    if "/" in host:
        raise ValueError('a path is written @PATH, or @"PATH" if it has spaces or commas')
    if len(host) > 253 or not _HOST_NAME.fullmatch(host):
        raise ValueError(f"not a host name; write {_FORMS}")
    return Address(host.lower(), port)


class _Collector:
    """Gathers entries in order, without repeats, through any files that they name."""

    forms = _FORMS

    def __init__(self) -> None:
        self._addresses: dict[Address, None] = {}
        self._folders: dict[Path, None] = {}
        self._dns_names: dict[Address, None] = {}
        self._local: Local | None = None
        self._inline = False
        self._files_open: set[str] = set()
        self._files_read: set[str] = set()

    def finish(self, source: str) -> WorkerList:
        has_nodes = bool(self._addresses or self._folders or self._dns_names or self._local)
        if self._inline and has_nodes:
            raise ValueError(
                f"{source} has 'inline', which loads with no nodes, beside some; give it alone. "
                f"A host of that name is written inline:{DEFAULT_PORT}."
            )
        if not has_nodes and not self._inline:
            raise ValueError(f"{source} is empty; name at least one node, as {_FORMS}")
        addresses, folders = tuple(self._addresses), tuple(self._folders)
        return WorkerList(addresses, self._local, folders, self._inline, tuple(self._dns_names))

    def add_item(self, item: object) -> None:
        if isinstance(item, str):
            if item.startswith("@") and "," not in item:  # The whole item is one path.
                self._add_entry(item.strip(), Path())
            else:
                self.add_text(item)
        elif isinstance(item, tuple | list) and _is_host_and_port(item):
            with _errors_prefixed(f"bad entry {_shown(tuple(item))}"):
                self._add_address(checked_address(*item))
        elif isinstance(item, os.PathLike):
            raise ValueError(f"bad entry {item!r}: write a path as '@{os.fspath(item)}'")
        else:
            raise ValueError(f"bad entry {_shown(item)}: give (host, port) or a string: {_FORMS}")

    def add_text(self, text: str, relative_to: Path = Path()) -> None:
        text, start = _without_invisibles(text), 0
        while token := _TOKEN.search(text, start):
            entry, start = token["entry"], token.end()
            if entry and entry[0] == "@" and entry[1:2] not in _QUOTES:
                entry = _whole_path(text[token.start() :], relative_to)
                start = token.start() + len(entry)
            if entry:
                self._add_entry(entry, relative_to)

    def add_file(self, path: Path) -> None:
        identity = os.path.realpath(path)
        if identity in self._files_open:
            raise ValueError(f"the host file {path} includes itself; remove this entry")
        if identity in self._files_read:
            return
        self._files_open.add(identity)
        text = _without_invisibles(_read_text(path))
        lines = re.split(r"\r\n|[\r\n\x85\u2028\u2029]", text)
        if not any(token["entry"] for line in lines for token in _TOKEN.finditer(line)):
            raise ValueError(f"the host file {path} is empty; name a node, as {self.forms}")
        for number, line in enumerate(lines, start=1):
            with _errors_prefixed(f"{path}, line {number}"):
                self.add_text(line, path.parent)
        self._files_open.remove(identity)
        self._files_read.add(identity)

    def _add_entry(self, entry: str, relative_to: Path) -> None:
        if entry.lstrip(_QUOTES).startswith("@"):
            self._add_path(entry.lstrip(_QUOTES)[1:].strip(_QUOTES), relative_to)
            return
        with _errors_prefixed(f"bad entry {_shown(entry)}"):
            self._add_nodes(entry)

    def _add_nodes(self, entry: str) -> None:
        if local := _LOCAL.fullmatch(entry):
            self._add_local(local[1])
        elif entry.lower() == INLINE:
            self._inline = True
        elif entry.lower().startswith(_DNS):
            # gRPC's users write three slashes after "dns:", so we accept those too.
            self._dns_names[_split_address(entry[len(_DNS) :].strip("/"))] = None
        else:
            for expanded in _expand_ranges(entry):
                self._add_address(_split_address(expanded))

    def _add_folder(self, path: Path) -> None:
        self._folders[path] = None

    def _add_path(self, text: str, relative_to: Path) -> None:
        if not text:
            raise ValueError("bad entry '@': put a host file or a folder right after the @")
        path = (relative_to / os.path.expanduser(text)).absolute()
        if os.path.isdir(path) or not os.path.exists(path):
            self._add_folder(path)
        else:
            self.add_file(path)

    def _add_local(self, count: str | None) -> None:
        if count is not None and not (_NUMBER.fullmatch(count) and 0 < int(count) <= MAX_WORKERS):
            raise ValueError(f"write local, or local:N for N workers, from 1 to {MAX_WORKERS}")
        local = Local(None if count is None else int(count))
        if self._local not in (None, local):
            raise ValueError("local is already named with another number of workers; keep one")
        self._local = local

    def _add_address(self, address: Address) -> None:
        self._addresses[address] = None
        if len(self._addresses) > MAX_NODES:
            raise ValueError(f"it takes the list over the limit of {MAX_NODES} nodes; name fewer")


class _LoginCollector(_Collector):
    """Gathers ssh hosts in place of nodes."""

    forms = _LOGIN_FORMS

    def __init__(self) -> None:
        super().__init__()
        # The keys are the logins' spellings in lower case.
        self.logins: dict[str, Login] = {}

    def _add_folder(self, path: Path) -> None:
        raise ValueError(f"{path} is not a host file; check the path")

    def _add_nodes(self, entry: str) -> None:
        if _LOCAL.fullmatch(entry) or entry.lower() == INLINE:
            raise ValueError("that is no host for ssh; name it in `workers`, or with --workers")
        if entry.startswith("-"):
            raise ValueError(
                "ssh's options belong in its config or in $RPCLOADER_SSH, and a port is written "
                "host:2222"
            )
        for expanded in _expand_ranges(entry.removeprefix("ssh://").removesuffix("/")):
            user, at_sign, place = expanded.rpartition("@")
            parts = _HOST_AND_PORT.fullmatch(place)
            if not parts or (at_sign and not _USER.fullmatch(user)) or "/" in place:
                raise ValueError(f"write {_LOGIN_FORMS}")
            # ssh's config tells upper from lower case, so the host keeps its spelling.
            host, port = parts["ipv6"] or parts["host"], parts["port"]
            if not (parts["ipv6"] or _HOST_NAME.fullmatch(host)):
                raise ValueError(f"not a host name; write {_LOGIN_FORMS}")
            number = _split_address(place).port
            login = Login(user, host, 0 if port is None else number)
            self.logins.setdefault(str(login).lower(), login)
            if len(self.logins) > MAX_NODES:
                raise ValueError(f"it takes the list over the limit of {MAX_NODES} hosts")


def _whole_path(text: str, relative_to: Path) -> str:
    """Returns the @PATH at the start of `text`. The path may hold spaces.

    A later word belongs to the path if a file exists under the longer name. So does every word up
    to the last one with a slash, since no host name has a slash.
    """
    line = re.split(r"[,\r\n]|\s+[#@]|\s+\w+://", text)[0]
    ends = [word.end() for word in re.finditer(r"\S+", line)]
    existing = [e for e in ends if os.path.exists(relative_to / os.path.expanduser(line[1:e]))]
    return line[: max([next(end for end in ends if end > line.rfind("/")), *existing])]


def _is_host_and_port(item: object) -> bool:
    match item:
        case [str(), int() as port]:
            return not isinstance(port, bool)
    return False


def _split_address(entry: str) -> Address:
    scheme, separator, rest = entry.partition("://")
    if separator:
        if scheme.lower() != "tcp":
            raise ValueError("the only schemes are tcp:// and dns://; write host:port")
        entry = rest.removesuffix("/")
    parts = _HOST_AND_PORT.fullmatch(entry)
    if parts is None:
        raise ValueError("too many colons; write host:port, or [::1]:port for IPv6")
    port = str(DEFAULT_PORT) if parts["port"] is None else parts["port"]
    if not _NUMBER.fullmatch(port):
        raise ValueError("the port must be a number right after the colon, as in node01:6543")
    return checked_address(parts["ipv6"] or parts["host"], int(port))


def _expand_ranges(entry: str) -> Iterator[str]:
    """Expands SLURM's notation, in which `r[1-2]n[08-09]` is r1n08, r1n09, r2n08 and r2n09."""
    pieces = _RANGE_GROUP.split(entry)
    literals = pieces[::2]
    groups = [[_parse_range(part) for part in group.split(",")] for group in pieces[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) > MAX_NODES:
        raise ValueError(f"it names more than the limit of {MAX_NODES} nodes; narrow the range")
    choices = [
        [str(number).zfill(width) for numbers, width in group for number in numbers]
        for group in groups
    ]
    for chosen in itertools.product(*choices):
        yield "".join(map("".join, zip(literals, (*chosen, ""), strict=True)))


def _parse_range(part: str) -> tuple[range, int]:
    """Returns the numbers of `08-10` or `12`, and the width that they are padded to."""
    bounds = _RANGE_PART.fullmatch(part)
    if bounds is None:
        raise ValueError("brackets hold numbers and ranges, as in node[01-04,07]")
    first, last = bounds[1], bounds[2] or bounds[1]
    if int(first) > int(last):
        raise ValueError(f"the range runs backwards; write {last}-{first}")
    return range(int(first), int(last) + 1), len(first)


def _read_text(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a FIFO could block for ever.
            raise ValueError(f"the host file {path} is not a regular file; save the list in one")
        with path.open("rb") as file:
            content = file.read(MAX_HOST_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"can't read the host file {path}: {error.strerror}; check its path and permissions"
        ) from error
    if len(content) > MAX_HOST_FILE_BYTES:
        raise ValueError(
            f"{path} is too large for a host file (over {MAX_HOST_FILE_BYTES} bytes); "
            "check the path"
        )
    text = _decode(content)
    if "\0" in text:
        raise ValueError(f"the host file {path} is not plain text; save it as UTF-8")
    return text


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        # Host names are ASCII, so the guess matters only to comments, spaces and quotes.
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def _without_invisibles(text: str) -> str:
    """Drops byte-order marks, zero-width spaces and the like, which come with pasted text."""
    if text.isascii():
        return text
    return "".join(character for character in text if unicodedata.category(character) != "Cf")


def _shown(entry: object) -> str:
    text = repr(entry)
    return text if len(text) <= 100 else f"{text[:100]}..."


@contextmanager
def _errors_prefixed(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__
