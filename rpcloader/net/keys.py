"""The key file: the one secret that a trainer and its nodes share.

It holds two CURVE key pairs, one for each role. Even their public halves must be kept secret.
"""

import errno
import hashlib
import logging
import os
import re
import shlex
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from rpcloader.errors import AuthenticationError

logger = logging.getLogger(__name__)

KEY_FILE_VARIABLE = "RPCLOADER_KEY_FILE"
FORMAT_VERSION = 1

_MAX_FILE_BYTES = 64 * 1024
_CLAIM_WAIT_S = 2.0
_CLAIM_POLL_S = 0.02
_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_LABELS = ("node-public", "node-secret", "trainer-public", "trainer-secret")
_USE_ANOTHER_PATH = f"set ${KEY_FILE_VARIABLE} to another path"


@dataclass(frozen=True)
class Key:
    """Both CURVE key pairs, in Z85, and the file that they came from."""

    path: Path
    node_public: bytes = field(repr=False)
    node_secret: bytes = field(repr=False)
    trainer_public: bytes = field(repr=False)
    trainer_secret: bytes = field(repr=False)

    @property
    def fingerprint(self) -> str:
        """A hash that is safe to show, and tells whether two machines hold the same key."""
        hashed = b"rpcloader fingerprint" + self.node_public + self.trainer_public
        return hashlib.sha256(hashed).hexdigest()[:12]


def key_path(explicit: str | os.PathLike[str] | None = None) -> Path:
    """Returns `explicit`, else $RPCLOADER_KEY_FILE, else rpcloader/key in the config folder."""
    chosen = explicit or os.environ.get(KEY_FILE_VARIABLE) or _config_folder() / "rpcloader/key"
    return Path(os.path.expanduser(chosen)).absolute()


def load_key(explicit: str | os.PathLike[str] | None = None, *, create: bool = True) -> Key:
    """Reads the key, and makes it on first use. Processes that race to make it get the same key."""
    path = key_path(explicit)
    key = _read(path)
    if key is None and create:
        fresh = _generate(path)
        with _drafted(fresh) as (draft, target):
            _publish_unless_present(draft, target)
        # We read the file to learn who won, as over NFS a link() that worked may report EEXIST.
        key = _read(path)
        if key == fresh:
            logger.info("made a new key at %s (fingerprint %s)", path, fresh.fingerprint)
    if key is None:
        raise AuthenticationError(
            f"there is no key file at {path}. Copy it from a machine that has the key, "
            f"or {_USE_ANOTHER_PATH}."
        )
    return key


def replace_key(explicit: str | os.PathLike[str] | None = None) -> Key:
    """Swaps in a new key atomically. A file that `load_key` would refuse is left as it is."""
    path = key_path(explicit)
    exists = _read(path) is not None
    fresh = _generate(path)
    with _drafted(fresh) as (draft, target):
        if exists and not target.stat().st_mode & stat.S_IWUSR:
            raise AuthenticationError(
                f"the key file {path} is read-only. To replace it, first run: {_chmod(path)}"
            )
        os.replace(draft, target)
    logger.info("made a new key at %s (fingerprint %s)", path, fresh.fingerprint)
    return fresh


def _config_folder() -> Path:
    configured = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if configured.is_absolute():  # The XDG specification says to ignore a relative one.
        return configured
    try:
        return Path.home() / ".config"
    except RuntimeError as error:
        raise AuthenticationError(
            f"this user has no home folder to keep the key in. Set ${KEY_FILE_VARIABLE} to a path."
        ) from error


def _generate(path: Path) -> Key:
    return Key(path, *zmq.curve_keypair(), *zmq.curve_keypair())


def _chmod(path: Path) -> str:
    return f"chmod 600 {shlex.quote(str(path))}"


def _format(key: Key) -> str:
    # The file uses hex, because Z85's $, # and & don't survive a shell or a YAML file.
    halves = (key.node_public, key.node_secret, key.trainer_public, key.trainer_secret)
    lines = [
        "# Secret: whoever has this file can run code on your nodes and trainers.",
        f"rpcloader-key {FORMAT_VERSION}",
    ]
    for label, half in zip(_LABELS, halves, strict=True):
        lines.append(f"{label} {z85.decode(half).hex()}")
    return "\n".join(lines) + "\n"


def _parse(path: Path, content: bytes) -> Key:
    # The content is secret, so no error message may quote it.
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = content.decode(encoding, errors="replace").splitlines()
    words = [word for line in lines for word in line.partition("#")[0].split()]
    values = dict(zip(words[::2], words[1::2], strict=False))

    version = values.get("rpcloader-key", "")
    if not re.fullmatch(r"[1-9][0-9]{0,5}", version):
        raise _damaged(path, "it lacks the 'rpcloader-key' line" if words else "it is empty")
    if int(version) > FORMAT_VERSION:
        raise AuthenticationError(
            f"the key file {path} has format version {version}, and this rpcloader reads up to "
            f"version {FORMAT_VERSION}. Upgrade rpcloader on this machine."
        )
    for label in _LABELS:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", values.get(label, "")):
            raise _damaged(path, f"its '{label}' line is missing or is not 64 hex digits")
    if len(words) != 2 * (1 + len(_LABELS)):
        raise _damaged(path, "it holds more than one key's lines")

    key = Key(path, *(z85.encode(bytes.fromhex(values[label])) for label in _LABELS))
    derived = (zmq.curve_public(key.node_secret), zmq.curve_public(key.trainer_secret))
    if derived != (key.node_public, key.trainer_public):
        raise _damaged(path, "its public and secret halves don't match")
    return key


def _damaged(path: Path, cause: str) -> AuthenticationError:
    return AuthenticationError(
        f"the key file {path} is damaged or is not an rpcloader key: {cause}. Copy it again "
        f"from a machine that has the key, delete it to get a new key, or {_USE_ANOTHER_PATH}."
    )


def _read(path: Path) -> Key | None:
    """Returns the key at `path`, or None if there is no file."""
    try:
        status = _stat_once_filled(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise AuthenticationError(
                f"the key file {path} is {kind}. Move it away, or {_USE_ANOTHER_PATH}."
            )
        if status.st_size > _MAX_FILE_BYTES:
            raise _damaged(path, "it is far too large")
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AuthenticationError(
            f"can't read the key file {path}: {error.strerror}. Check its owner and the folders "
            f"above it, or {_USE_ANOTHER_PATH}."
        ) from error
    key = _parse(path, content)
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise AuthenticationError(
            f"the key file {path} is open to other users (mode {stat.S_IMODE(status.st_mode):o}), "
            f"who could use it to run code as you. Run: {_chmod(path)}"
        )
    return key


def _stat_once_filled(path: Path) -> os.stat_result:
    """Waits a while if the file is empty, as another process may be about to put its key there."""
    deadline = time.monotonic() + _CLAIM_WAIT_S
    while True:
        status = path.stat()
        if status.st_size or not stat.S_ISREG(status.st_mode) or time.monotonic() >= deadline:
            return status
        time.sleep(_CLAIM_POLL_S)


@contextmanager
def _drafted(key: Key) -> Iterator[tuple[Path, Path]]:
    """Writes `key` to a private file beside its target, and yields both paths."""
    # We write to where a symbolic link leads, so that a link to a shared key stays a link.
    target = Path(os.path.realpath(key.path))
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(_format(key))
                file.flush()
                os.fsync(descriptor)
            yield Path(name), target
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise AuthenticationError(
            f"can't write the key file {key.path}: {error.strerror}. Make {target.parent} a "
            f"writable folder, or {_USE_ANOTHER_PATH}."
        ) from error


def _publish_unless_present(draft: Path, target: Path) -> None:
    try:
        try:
            os.link(draft, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            # Without hard links, we claim the name with an empty file, on which readers wait.
            target.touch(mode=0o600, exist_ok=False)
            os.replace(draft, target)
    except FileExistsError:
        logger.debug("another process made %s first", target)
