"""Trainers that need a process of their own: one under `rpcloader run`, and Ray Data's.

Such a process stays up for all of its turns. It takes a turn for each line on its standard input,
and answers with a line of figures.
"""

import json
import multiprocessing
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from benchmarks.bench import Bench
from benchmarks.consume import Turn, measure_throughput
from benchmarks.processes import read_ready_line, run_module


@contextmanager
def open_outside(
    bench: Bench,
    make_loader: Callable[[], Iterable],
    *,
    wrapper: Sequence[str] = (),
    namespace: str | None = None,
) -> Iterator[Turn]:
    """Call `make_loader` in a new Python, which runs under `python -m WRAPPER` if there is one."""
    path = bench.folder / uuid.uuid4().hex
    path.write_bytes(pickle.dumps(make_loader))
    arguments = [*([*wrapper, sys.executable, "-m"] if wrapper else []), __name__, path]
    with run_module(arguments, bench.cores.trainer, namespace) as process:

        def take_turn(seconds: float, warm_up_s: float) -> dict[str, float]:
            print(seconds, warm_up_s, file=process.stdin, flush=True)
            return json.loads(read_ready_line(process, r"(\{.*\})"))

        read_ready_line(process, "(ready)")
        yield take_turn
        process.stdin.close()
        process.wait(30)


def main(path: str) -> None:
    # Whatever the libraries print must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(1)
    with open(path, "rb") as file:
        loader = pickle.load(file)()
    for _ in loader:
        if multiprocessing.active_children():
            raise RuntimeError("the loader has started torch's workers on the trainer's core")
        break
    print("ready", file=answers)
    for line in sys.stdin:
        print(json.dumps(measure_throughput(loader, *map(float, line.split()))), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
