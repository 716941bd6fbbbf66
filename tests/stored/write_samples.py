"""Writes one release's samples: `python -m tests.stored.write_samples NAME`.

Run it once for a release that changes a format, and never over samples that exist.
"""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from tests.stored.loaders import LOADERS, epochs, seed

# Pickles hold the paths of the key and the nodes. These follow the reader's working folder.
KEY, NODES = "/proc/self/cwd/key", "/proc/self/cwd/nodes"


def run_of(make):
    seed(7)
    loader = make()
    first_epoch, between = epochs(loader, 1), loader.state_dict()
    iterator = iter(loader)
    head = epochs(islice(iterator, 3), 1)
    midway = loader.state_dict()
    batches = first_epoch + head + epochs(iterator, 1) + epochs(loader, 1)
    return {"batches": batches, "between epochs": between, "in the second epoch": midway}


def objects_of(shapes, pool):
    shapes.SETTINGS["scale"], shapes.adjust = 3, shapes.make_offset(0.5)
    handle = RemoteDataset(pool, shapes.Table, torch.arange(4.0), np.arange(4), shapes.UNSET)
    handle.shift = 100
    del handle.spare
    handle.set_epoch(2)
    handle.apply(shapes.jitter)
    other = RemoteDataset(pool, shapes.Table, torch.ones(2), [8, 9])
    joined = RemoteDataset(pool, ConcatDataset, [handle, other])
    over_handle = RemoteDataLoader(handle, 2, True, persistent_workers=True)
    streams = LOADERS["persistent streams"](shapes, pool)
    resuming = LOADERS["shuffled"](shapes, pool)
    epochs(over_handle, 1)
    epochs(streams, 1)
    next(iter(resuming))
    resuming.load_state_dict(resuming.state_dict())
    return {
        "handle": handle,
        "handle of handles": joined,
        "iterable handle": RemoteDataset(pool, shapes.Passes),
        "loader over a handle": over_handle,
        "loader of persistent streams": streams,
        "loader with a loaded state": resuming,
        "stats": over_handle.stats(),
    }


def read_through(stored):
    """What a user gets from an unpickled object."""
    seed(11)
    if isinstance(stored, dict):
        return {"batches": stored["batches"]}
    if isinstance(stored, RemoteDataset):
        is_stream = isinstance(stored, torch.utils.data.IterableDataset)
        return list(RemoteDataLoader(stored, 2, num_workers=int(is_stream)))
    return epochs(stored, 2)


def main(target):
    target.mkdir()
    project = Path(tempfile.gettempdir()) / "project"
    project.mkdir()
    for name in ("shapes.py", "drawing_shapes.py"):
        shutil.copy(Path(__file__).with_name(name), project)
    os.chdir(project)
    sys.path.insert(0, str(project))
    sys.argv[:] = ["train.py"]
    shapes = importlib.import_module("shapes")
    # Or their source would be in the pickles too.
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]
    launch = [sys.executable, "-m", "rpcloader.launch", "--port=0", "--key-file=key"]
    with subprocess.Popen([*launch, "--announce=nodes"], stdout=subprocess.PIPE) as launcher:
        try:
            launcher.stdout.readline()
            with WorkerPool(f"@{NODES}", key_file=KEY) as pool:
                runs = {name: run_of(partial(make, shapes, pool)) for name, make in LOADERS.items()}
                del sys.modules["drawing_shapes"]
                pickles = {n: pickle.dumps(made) for n, made in objects_of(shapes, pool).items()}
            objects = {
                name: {"pickle": torch.tensor(list(data), dtype=torch.uint8)}
                | {"gives": read_through(pickle.loads(data))}
                for name, data in pickles.items()
            }
        finally:
            launcher.terminate()
            shutil.rmtree(project)
    torch.save(runs, target / "runs.pt")
    torch.save(objects, target / "objects.pt")


if __name__ == "__main__":
    main(Path(__file__).parent / "samples" / sys.argv[1])
