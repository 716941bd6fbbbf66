"""Makes a process on a node look like the trainer's, as far as the user's code can tell."""

import locale
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from rpcloader.errors import DatasetMismatchError, RpcLoaderError
from rpcloader.payload.steps import Environment, ProcessSettings, Rank, TimeZone, utc_offsets
from rpcloader.torch_compat import torch_internals
from rpcloader.usercode.restore import assign_globals, importer, rank_reads

_entered: ProcessSettings | None = None
_own_environ = dict(os.environ)
# The environment variables that the trainer has given us so far.
_given: dict[str, str | None] = {}


def enter(environment: Environment) -> None:
    global _entered
    # Adopting equal settings again would undo what the user's code has set here.
    if environment.settings != _entered:
        _entered = environment.settings
        _adopt(_entered)
    importer.add_sources(environment.modules)
    assign_globals.receive(environment.variables)


def _adopt(settings: ProcessSettings) -> None:
    _adopt_environ(settings)
    time.tzset()
    if settings.time_zone:
        adopt_time_zone(settings.time_zone)
    adopt_locale(settings.locale)
    folder = settings.folder
    if folder and os.path.isdir(folder) and os.access(folder, os.X_OK):
        os.chdir(folder)
    sys.argv[:] = settings.argv
    torch.set_default_dtype(settings.default_dtype)
    _join(settings.group)


def become(rank: Rank) -> None:
    """Takes on another rank's identity, and leaves all else as the build has left it."""
    global _entered
    assert _entered
    _entered = _entered._replace(environ=_entered.environ | rank.variables, group=rank.group)
    _adopt_environ(_entered)
    _join(rank.group)


def _join(group: tuple[int, int] | None) -> None:
    if dist.is_available():
        dist.group.WORLD = _group_of_one(*group) if group else None


def _adopt_environ(settings: ProcessSettings) -> None:
    """Applies only the trainer's latest changes, so that a constructor's own changes last."""
    wanted = dict(settings.environ_defaults) | settings.environ
    changes = {name: _own_environ.get(name) for name in _given if name not in wanted}
    changes |= {name: value for name, value in wanted.items() if _given.get(name, 0) != value}
    for name, value in changes.items():
        os.environ[name] = value or ""
        if value is None:
            del os.environ[name]  # pop() would count as reading the rank.
    _given.clear()
    _given.update(wanted)


def _group_of_one(rank: int, world_size: int) -> "dist.ProcessGroup":
    """Makes a group that knows the rank. Without one, datasets take themselves for rank 0 of 1."""

    class Detached(dist.ProcessGroup):
        def barrier(self, *_: object, **__: object) -> object:  # type: ignore[override]
            if world_size > 1:
                raise RpcLoaderError(
                    "torch.distributed.barrier() can't wait for the other ranks on a data node. "
                    "Prepare the files and call barrier() in the trainer, before making the "
                    "RemoteDataset."
                )
            done: torch.futures.Future[None] = torch.futures.Future()
            done.set_result(None)
            return done  # Older versions of torch wait on this, as does async_op=True.

        def rank(self) -> int:
            rank_reads.notice()
            return rank

        def _refuse(self, *_: object, **__: object) -> Any:
            raise RuntimeError(f"this is the process group {self!r}")

        allreduce = allgather = broadcast = _refuse

        def __repr__(self) -> str:  # torch's error for any other collective shows this.
            return "<of a data node, which knows the trainer's rank but can join no collective>"

    group = Detached(rank, world_size)  # type: ignore[call-arg]
    torch_internals.list_process_group(group)
    return group


def adopt_time_zone(zone: TimeZone) -> None:
    """Tries other names if the trainer's $TZ fails. The C library takes unknown zones for UTC."""
    for name in zone.other_names:
        if utc_offsets() == zone.offsets:
            return
        os.environ["TZ"] = name
        time.tzset()
    if utc_offsets() != zone.offsets:
        raise DatasetMismatchError(
            "this node can't take on the trainer's time zone. Install tzdata there, or keep each "
            'node\'s own zone with WorkerPool(per_node=["TZ"]).'
        )


def adopt_locale(names: tuple[tuple[str, str], ...]) -> None:
    for category, name in names:
        # Python sets LC_CTYPE by itself, and in effect takes only the encoding from it.
        is_utf8 = category == "LC_CTYPE" and name.lower().endswith((".utf-8", ".utf8"))
        if not (_set_locale(category, name) or (is_utf8 and _set_locale(category, "C.UTF-8"))):
            raise DatasetMismatchError(
                f"this node lacks the locale {name!r}, which the trainer uses for {category}. "
                'Install it, or keep each node\'s own locale with WorkerPool(per_node=["LC_*"]).'
            )


def _set_locale(category: str, name: str) -> bool:
    try:
        locale.setlocale(getattr(locale, category), name)
    except locale.Error:
        return False
    return True
