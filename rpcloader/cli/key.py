"""`rpcloader key`."""

import os
import sys

from rpcloader.net.keys import key_path, load_key, replace_key
from rpcloader.system.text import plain


def show(key_file: str | None, replace: bool, path_only: bool) -> None:
    existed = os.path.exists(key_path(key_file))
    key = replace_key(key_file) if replace else load_key(key_file)
    if not path_only:
        print(f"path         {plain(key.path)}\nfingerprint  {key.fingerprint}", flush=True)
    elif sys.stdout and not sys.stdout.isatty():
        sys.stdout.buffer.write(os.fsencode(key.path) + b"\n")  # A script needs its very bytes.
    else:
        print(plain(key.path))
    if replace or not existed:
        restart = ", and restart the launchers" if existed else ""
        print(
            f"This key is new. Copy it to the machines that don't share this file{restart}.",
            file=sys.stderr,
        )
