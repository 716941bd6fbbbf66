"""What every benchmark is handed: the options, the cores, the servers, and alternating rounds."""

import os
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.cpu import Cores, hold_process_to, wait_until_children_rest
from benchmarks.results import Rounds
from benchmarks.servers import Servers
from rpcloader.fast import machine_code

T = TypeVar("T")


class Skipped(Exception):
    """This machine cannot run the benchmark; the message says why."""


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    seconds: float = 1.5
    only: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bench:
    options: Options
    cores: Cores
    servers: Servers
    folder: Path
    # Remarks that are printed below the tables.
    notes: list[str] = field(default_factory=list)

    def wants(self, contender: str) -> bool:
        """Return whether `--only` names the contender, or the part of its name before a comma."""
        names = {contender.lower(), contender.split(",")[0].lower()}
        return not self.options.only or not names.isdisjoint(self.options.only)

    @contextmanager
    def on(self, cores: Cores) -> Iterator["Bench"]:
        """Yield a bench like this one, with other cores and with servers of its own."""
        with ExitStack() as stack:
            stack.callback(hold_process_to, self.cores.trainer)
            hold_process_to(cores.trainer)
            yield replace(self, cores=cores, servers=Servers(cores.data, stack))

    def compare(
        self,
        contenders: Mapping[str, AbstractContextManager[T]],
        measure: Callable[[T], Mapping[str, float]],
    ) -> Mapping[str, Rounds]:
        """Open the wanted contenders and measure them in turns. The result is keyed by metric."""
        results: dict[str, Rounds] = defaultdict(dict)
        with ExitStack() as stack:
            turns = [
                (name, stack.enter_context(contender))
                for name, contender in contenders.items()
                if self.wants(name)
            ]
            for _ in range(self.options.rounds):
                for name, contender in turns:
                    wait_until_children_rest()
                    for metric, value in measure(contender).items():
                        results[metric].setdefault(name, []).append(value)
                turns = turns[1:] + turns[:1]  # No contender always goes first.
        return results


@contextmanager
def open_bench(options: Options, cores: Cores | None = None) -> Iterator[Bench]:
    """Make this process the trainer, with a key of its own, and clean up however it ends."""
    cores = cores or Cores.choose()
    machine_code.compile_now()
    hold_process_to(cores.trainer)
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="rpcloader-bench-") as folder, ExitStack() as stack:
        os.environ["RPCLOADER_KEY_FILE"] = str(Path(folder, "key"))
        yield Bench(options, cores, Servers(cores.data, stack), Path(folder))
