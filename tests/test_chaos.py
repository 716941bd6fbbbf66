"""Seeded faults of every kind against one long stream, which must not change."""

import contextlib
import errno
import gc
import os
import random
import signal
import zlib
from collections import Counter
from functools import partial
from itertools import chain, islice, repeat

import psutil
import pytest
import torch

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.trainer.scheduling.health import MAX_PAUSE_S
from tests.leaks import open_in
from tests.nodes import is_running, wait_until
from tests.relay import Relay
from tests.toys import BULKY, Augmented, die

BATCHES_PER_FAULT = 40
MIB = 1 << 20


def illness():
    """Of the node that this runs on."""
    folder = os.environ.get("ILLNESS_FOLDER")
    return folder and next(iter(os.listdir(folder)), None)


def suffer(index):
    match illness():
        case "raise":
            raise OSError(errno.ESTALE, "Stale file handle")
        case "die" if index % 3 == 0:
            die()
        case "hang" if index % 5 == 0:
            wait_until(lambda: illness() != "hang", 600)


def make_dataset():
    if illness() == "build":
        raise FileNotFoundError("annotations.json")
    return Augmented(500, BULKY, suffer)


class Victim:
    """A node behind a relay, and the things that can happen to it."""

    def __init__(self, start_node, folder):
        folder.mkdir()
        self._folder = folder
        self._start_node = partial(start_node, env={"ILLNESS_FOLDER": str(folder)})
        self.launcher = self._start_node()
        self.relay = Relay(self.launcher)

    def _fall_ill(self, name):
        path = self._folder / name
        path.touch()
        return path.unlink

    def raise_on_reads(self, _):
        return self._fall_ill("raise")

    def run_out_of_memory(self, _):
        return self._fall_ill("die")

    def hang_on_some_files(self, _):
        return self._fall_ill("hang")

    def fail_to_build(self, _):
        mend = self._fall_ill("build")
        self.relay.cut()
        return mend

    def slow_the_link(self, chance):
        self.relay.bytes_per_s = chance.choice([2_000, 500_000])
        return lambda: setattr(self.relay, "bytes_per_s", None)

    def kill_a_process(self, chance):
        processes = sorted(self.launcher.descendants(), key=lambda process: process.pid)[1:]
        if processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(processes).kill()

    def freeze_a_process(self, chance):
        # There are none while a fork server that was killed is being replaced.
        processes = sorted(wait_until(self.launcher.descendants), key=lambda process: process.pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            processes[-1].suspend()
            return lambda: is_running(processes[-1]) and processes[-1].kill()

    def cut_now(self, _):
        self.relay.cut()

    def cut_in_a_transfer(self, chance):
        self.relay.trip_after = chance.randrange(4 * BULKY * 8)

    def freeze(self, _):
        self.launcher.signal(signal.SIGSTOP)
        return lambda: self.launcher.signal(signal.SIGCONT)

    def black_hole(self, _):
        self.relay.swallow()
        return self.relay.restore

    def restart(self, chance):
        self.launcher.signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
        return self._start_again

    def _start_again(self):
        old = self.launcher
        old.process.wait()
        self.launcher = self._start_node(f"--data-port={old.data_port}", port=old.port).warm()


WEIGHTS = {
    Victim.kill_a_process: 8,
    Victim.freeze_a_process: 2,
    Victim.cut_now: 2,
    Victim.cut_in_a_transfer: 3,
    Victim.freeze: 2,
    Victim.black_hole: 2,
    Victim.restart: 1,
    Victim.slow_the_link: 3,
    Victim.hang_on_some_files: 2,
    Victim.raise_on_reads: 3,
    Victim.run_out_of_memory: 2,
    Victim.fail_to_build: 1,
}
# If these befall the only node that serves, the user rightly gets an error.
NEED_A_HEALTHY_NODE = (Victim.raise_on_reads, Victim.run_out_of_memory, Victim.fail_to_build)
pytestmark = pytest.mark.filterwarnings("ignore:.* is (rested|left out)")


def loader_on(workers):
    generator = torch.Generator().manual_seed(0)
    dataset = RemoteDataset(workers, make_dataset)
    return RemoteDataLoader(dataset, 2, shuffle=True, generator=generator)


def checksums(loader):
    for batch in chain.from_iterable(repeat(loader)):
        yield [zlib.crc32(tensor.numpy()) for tensor in batch]


def descriptors(process):
    """Counted by whether they hold a batch. A node has those for as long as it is far ahead."""
    return Counter(target.startswith("/memfd:rpcloader") for _, target in open_in(process.pid))


def footprint(process):
    gc.collect()
    children = process.children(recursive=True)
    return process.memory_info().rss, descriptors(process)[False], len(children)


def batch_files(launcher):
    """Counted while the trainer is still connected, since its leaving would hide a leak."""
    assert wait_until(lambda: launcher.status().trainers)
    return descriptors(psutil.Process(launcher.pid))[True]


def run_chaos(start_node, steady, folder, faults):
    """Returns the footprints of the trainer and a node, every tenth of the way."""
    chance, victims = random.Random(0), [Victim(start_node, folder / name) for name in "ab"]
    expected = list(islice(checksums(loader_on(steady)), len(faults) * BATCHES_PER_FAULT))
    addresses, footprints = [victim.relay.address for victim in victims], []
    node = psutil.Process(victims[0].launcher.pid)
    with victims[0].relay, victims[1].relay, WorkerPool(addresses, node_timeout=1) as pool:
        loader = loader_on(pool)
        stream = checksums(loader)
        for number, fault in enumerate(faults):
            wanted = expected[number * BATCHES_PER_FAULT :][:BATCHES_PER_FAULT]
            assert list(islice(stream, 10)) == wanted[:10]
            if fault in NEED_A_HEALTHY_NODE:
                # The loader's, not its handle's: a node whose probes failed still serves that one.
                deployment = loader._core._versions._version.deployment
                wait_until(lambda d=deployment: d.status.serving == 2, MAX_PAUSE_S + 30)
            # The first node is never restarted, so that a leak in it would add up.
            mend = fault(victims[1] if fault is Victim.restart else chance.choice(victims), chance)
            if fault is Victim.fail_to_build:
                wait_until(lambda: "annotations.json" in str(loader.stats()))
            assert list(islice(stream, BATCHES_PER_FAULT - 10)) == wanted[10:], fault.__name__
            if mend:
                mend()
            # Each hundredth fault ends with an epoch, when no prefetched batch is in memory.
            if (number + 1) % (len(faults) // 10 or 1) == 0:
                print(f"{number + 1} faults so far")
                footprints.append((*footprint(psutil.Process()), *footprint(node)))
        # Most faults end the session, and so free what it has leaked. These don't.
        for _ in range(len(faults) // 5):
            victims[0].kill_a_process(chance)
            assert len(list(islice(stream, BATCHES_PER_FAULT))) == BATCHES_PER_FAULT
        stream.close()
        wait_until(lambda: not batch_files(victims[0].launcher))
    for victim in victims:
        victim.launcher.wait_until_unused()
    wait_until(lambda: victims[0].launcher.status().buffer_bytes == 0)
    wait_until(lambda: not descriptors(node)[True])
    return footprints


def test_every_fault_leaves_the_stream_unchanged(start_node, nodes, tmp_path):
    assert run_chaos(start_node, nodes, tmp_path, [*WEIGHTS, *[Victim.kill_a_process] * 5])


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_a_thousand_faults_leave_the_stream_unchanged_and_nothing_grows(
    start_node, nodes, tmp_path
):
    faults = random.Random(1).choices([*WEIGHTS], [*WEIGHTS.values()], k=1000)
    footprints = run_chaos(start_node, nodes, tmp_path, faults)
    print(Counter(fault.__name__ for fault in faults))
    print("trainer, then node: resident bytes, descriptors, processes", *footprints, sep="\n")
    # Each restart keeps two descriptors of the test's own, for the launcher's output.
    slack = (30 * MIB, 15 + 2 * faults.count(Victim.restart), 4, 10 * MIB, 15, 4)
    for column, allowed in zip(zip(*footprints, strict=True), slack, strict=True):
        assert max(column[-3:]) <= max(column[:4]) + allowed
