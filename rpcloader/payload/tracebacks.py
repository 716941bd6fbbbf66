"""Makes a node's tracebacks and stacks readable in the trainer, which has the script's source."""

import linecache
import re
from types import TracebackType

from rpcloader.system.text import plain

_FRAME_WITHOUT_SOURCE = re.compile(
    r'^([ |]*)File "(.*)", line (\d+), in .*\n(?!\1  )', re.MULTILINE
)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUR_FILES = re.compile(r"/rpcloader/(node|usercode|payload)/|^<frozen runpy>|/runpy\.py$")


def from_users_code(traceback: TracebackType | None) -> TracebackType | None:
    """Without our own frames that lead to the user's. An error of ours keeps them all."""
    entry = traceback
    while entry and _OUR_FILES.search(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return entry or traceback


def with_sources(traceback: str) -> str:
    """Adds the lines of a script or a notebook, whose files a node need not have."""

    def add_source(frame: re.Match[str]) -> str:
        source = linecache.getline(frame[2], int(frame[3])).strip()
        return f"{frame[0]}{frame[1]}  {source}\n" if source else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(add_source, traceback)


def readable_stack(dump: str) -> str:
    """faulthandler's dump as Python prints a traceback, from where the user's code begins."""
    frames = _DUMPED_FRAME.findall(dump)[::-1]
    users = [frame for frame in frames if not _OUR_FILES.search(frame[0])]
    lines = (
        f'  File "{plain(path)}", line {line}, in {plain(function)}\n'
        for path, line, function in users or frames
    )
    return with_sources("".join(lines)).rstrip()
