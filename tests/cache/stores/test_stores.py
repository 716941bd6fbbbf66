"""The memory and the disk, under writers that die or freeze, and their keepers."""

import contextlib
import errno
import hashlib
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from rpcloader import RpcLoaderError, RpcLoaderWarning
from rpcloader.cache.node_cache import NodeCache
from rpcloader.cache.stores import memory
from rpcloader.cache.stores.disk import DiskStore, open_private_folder
from rpcloader.cache.stores.memory import CacheCounter
from rpcloader.node.shared.posix import punch_hole
from rpcloader.node.supervisor import cache_keeper
from rpcloader.node.supervisor.cache_keeper import CacheKeeper, DiskKeeper, MemoryKeeper
from rpcloader.system import limits
from tests.nodes import wait_until

MIB = 1 << 20
PLENTY = 1 << 40


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def parts(number, size=100_000):
    return [memoryview(b"head"), memoryview(b""), memoryview(key(number) * (size // 32))]


def allocate(sizes):
    return [memoryview(bytearray(size)) for size in sizes]


def fill(store, numbers, session):
    for number in numbers:
        if store.get(key(number), session, allocate, bool) is None:
            store.put(key(number), session, parts(number))


def present(store, numbers, session=999):
    found = {number: store.get(key(number), session, allocate, bool) for number in numbers}
    assert all(got in (None, parts(number)) for number, got in found.items())
    return [number for number, got in found.items() if got]


def sweep_all(store):
    store.sweep((), PLENTY, 0, punch_hole)


def test_a_full_store_keeps_what_it_has_for_the_running_job(new_store):
    store = new_store(MIB)
    keeper = MemoryKeeper(store, MIB, PLENTY)
    for _ in range(3):
        fill(store, range(30), session=1)
        keeper.tend({1: 0}, PLENTY)
        assert store.held_bytes <= MIB and present(store, range(30), 1) == [*range(10)]
    assert store.total(CacheCounter.ENTRIES) == 10


def test_it_yields_only_what_no_running_job_has_used(new_store):
    store = new_store(MIB)
    keeper = MemoryKeeper(store, MIB, PLENTY)
    fill(store, range(30), session=1)
    keeper.tend({1: 0}, PLENTY)
    fill(store, range(3), session=2)
    fill(store, range(3), session=3)
    keeper.tend({2: 0}, PLENTY)
    assert store.total(CacheCounter.ENTRIES) == 10  # Nobody has asked for room.
    for _ in range(3):
        fill(store, range(100, 130), session=2)
        keeper.tend({2: 0}, PLENTY)
    assert present(store, range(130)) == [0, 1, 2, *range(100, 107)] and store.held_bytes <= MIB


def test_finding_an_entry_stale_is_no_use_of_it(new_store):
    store = new_store(MIB)
    keeper = MemoryKeeper(store, MIB, PLENTY)
    fill(store, range(30), session=1)
    assert not any(store.get(key(n), 2, allocate, lambda _: False) for n in range(30))
    for _ in range(3):
        fill(store, range(100, 130), session=2)
        keeper.tend({2: 0}, PLENTY)
    assert present(store, range(130)) == [*range(100, 110)]


def test_it_stops_growing_and_then_shrinks_as_memory_runs_out(new_store, caplog):
    store = new_store(8 * MIB)
    keeper = MemoryKeeper(store, 8 * MIB, limit_bytes=16 * MIB)
    store.count(CacheCounter.MISSES)

    def held_beside(others):
        for _ in range(2):
            keeper.tend({1: 0}, 16 * MIB - others - store.held_bytes)
            fill(store, range(100), session=1)
        return store.held_bytes / MIB

    assert 2.8 < held_beside(9 * MIB) <= 3 and "stopped growing" in caplog.text
    assert 2.8 < held_beside(10 * MIB) <= 3
    assert held_beside(11 * MIB + MIB // 2) <= 0.5
    assert 7.8 < held_beside(0) <= 8 and len(present(store, range(100))) > 75


def test_decoded_images_leave_room_for_results_and_for_a_trainer(new_store):
    store = new_store(8 * MIB)
    keeper = MemoryKeeper(store, 8 * MIB, limit_bytes=16 * MIB)
    for others, spare in [(0, 6 * MIB), (5 * MIB, 3 * MIB), (9 * MIB, 0)]:
        keeper.tend({1: 0}, 16 * MIB - others - store.held_bytes)
        assert store.spare_bytes == spare


@pytest.mark.parametrize("size", [0, 64, 512, 4096])
def test_entries_of_any_size_fill_the_store_and_then_make_way(new_store, size):
    store = new_store(MIB)
    keeper = MemoryKeeper(store, MIB, PLENTY)
    for number in range(MIB // (size + 64)):
        store.put(key(number), 1, parts(number, size))
    count = store.total(CacheCounter.ENTRIES)
    assert 0.95 * MIB < store.held_bytes <= MIB and count > 0.55 * MIB / (size + 108)
    assert all(store.get(key(n), 1, allocate, bool) == parts(n, size) for n in range(count // 2))
    newer = range(10**6, 10**6 + 100)
    for _ in range(2):
        keeper.tend({2: 0}, PLENTY)
        for number in newer:
            store.put(key(number), 2, parts(number, size))
    assert all(store.get(key(n), 2, allocate, bool) == parts(n, size) for n in newer)
    sweep_all(store)
    assert store.held_bytes < MIB // 16


def test_the_memory_is_still_tended_after_an_error(monkeypatch, caplog):
    looks = []

    def memory_free():
        looks.append(None)
        if len(looks) < 3:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return PLENTY

    monkeypatch.setattr(limits, "memory_free", memory_free)
    monkeypatch.setattr(cache_keeper, "_IDLE_INTERVAL_S", 0.01)
    keeper = CacheKeeper(MIB, None)
    try:
        wait_until(lambda: keeper._store.allowed_bytes == MIB, 10)
    finally:
        keeper.stop()
        wait_until(lambda: "rpcloader-cache" not in [each.name for each in threading.enumerate()])
        os.close(keeper._store.fd)
        vars(keeper._store).clear()
    assert caplog.text.count("Too many open files") == 1


def test_a_writer_that_wakes_after_a_sweep_leaves_no_entry(new_store, monkeypatch):
    store, write = new_store(), memory.write_at

    def frozen_halfway(fd, offset, pieces):
        write(fd, offset, pieces)
        sweep_all(store)
        write(fd, offset, pieces[:2])  # Its header is whole, and its data gone.

    with monkeypatch.context() as patch:
        patch.setattr(memory, "write_at", frozen_halfway)
        store.put(key(1), 1, parts(1))
    assert present(store, [1]) == []
    fill(store, [1], session=1)
    assert present(store, [1]) == [1]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_reader_that_wakes_after_a_sweep_has_a_miss(new_store, is_replaced):
    store = new_store()
    fill(store, [1], session=1)
    store.sweep([1], 0, 0, punch_hole)

    def frozen_before_copying(sizes):
        if is_replaced:
            store.put(key(1), 1, parts(1))
        store.sweep([1] * is_replaced, PLENTY, 0, punch_hole)
        return allocate(sizes)

    assert store.get(key(1), 1, frozen_before_copying, bool) is None


HAMMER = """
import hashlib, random, sys
from rpcloader.cache.stores.memory import MemoryStore, CacheCounter
store = MemoryStore(int(sys.argv[1]))
print(flush=True)
while True:
    number = random.randrange(40)
    key = hashlib.sha256(b"%d" % number).digest()
    parts = [memoryview(key * size) for size in (1, number * 500, 300)]
    got = store.get(key, 1, lambda sizes: [memoryview(bytearray(size)) for size in sizes], bool)
    assert got is None or list(map(bytes, got)) == list(map(bytes, parts))
    store.count(CacheCounter.MISSES if got is None else CacheCounter.HITS)
    if got is None or random.random() < 0.2:
        store.put(key, 1, parts)
"""


def test_killed_and_frozen_processes_spoil_nothing_and_hold_nobody_up(new_store):
    store, chance, everyone = new_store(8 * MIB), random.Random(0), []

    def start():
        command = [sys.executable, "-c", HAMMER, str(store.fd)]
        process = subprocess.Popen(command, pass_fds=[store.fd], stdout=subprocess.PIPE)
        everyone.append(stack.enter_context(process))
        stack.callback(process.kill)
        process.stdout.readline()
        return process

    def others_go_on():
        goal = store.total(CacheCounter.HITS) + 10
        store.sweep((), 4 * MIB, 0, punch_hole)
        wait_until(lambda: store.total(CacheCounter.HITS) > goal)
        store.sweep((), 4 * MIB, 0, punch_hole)

    with contextlib.ExitStack() as stack:
        running = [start(), start()]
        for step in range(24):
            victim = running.pop(chance.randrange(2))
            victim.send_signal(signal.SIGSTOP if step % 6 else signal.SIGKILL)
            others_go_on()
            victim.send_signal(signal.SIGCONT)
            running.append(victim if step % 6 else start())
    assert {process.returncode for process in everyone} == {-signal.SIGKILL}
    sweep_all(store)
    assert store.held_bytes < MIB // 4 and store.total(CacheCounter.ENTRIES) == 0


@pytest.fixture
def disk(tmp_path):
    store = DiskStore(open_private_folder(tmp_path))
    yield store
    os.close(store.fd)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_torn_file_is_a_miss_and_is_written_again(disk, tmp_path):
    disk.put(key(1), parts(1, 64))
    (path,) = files_in(tmp_path)
    whole = path.read_bytes()
    assert path.stat().st_mode & 0o077 == 0
    for place in range(len(whole)):
        for torn in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 64]) + whole[place + 1 :],
        ):
            path.write_bytes(torn)
            assert disk.get(key(1), allocate, bool) is None
    assert disk.put(key(1), parts(1, 64)) == 0 and disk.get(key(1), allocate, bool) == parts(1, 64)


def test_a_full_disk_costs_a_warning_and_leaves_no_file(disk, new_store, tmp_path, monkeypatch):
    cache, write = NodeCache(new_store(), disk), os.pwritev

    def run_out(fd, pieces, offset):
        if not os.readlink(f"/proc/self/fd/{fd}").startswith(str(tmp_path)):
            return write(fd, pieces, offset)
        if offset:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, pieces[:1], offset)

    monkeypatch.setattr(os, "pwritev", run_out)
    monkeypatch.setattr(disk, "room_bytes", lambda: PLENTY)
    with pytest.warns(RpcLoaderWarning, match="No space left"):
        cache.put(key(1), parts(1))
    assert files_in(tmp_path) == [] and cache.get(key(1), allocate, bool) == parts(1)


def test_a_disk_yields_what_ended_jobs_left(disk, new_store, tmp_path, monkeypatch):
    counters = new_store(0)
    cache, keeper = NodeCache(counters, disk), DiskKeeper(disk, counters)
    monkeypatch.setattr(disk, "room_bytes", lambda: 450_000 - sum(f.size for f in disk.files()))

    def epoch(numbers):
        missed = [number for number in numbers if not cache.get(key(number), allocate, bool)]
        for number in missed:
            cache.put(key(number), parts(number))
        keeper.tend({1: time.time() - 60})
        return missed

    assert epoch(range(6)) == [*range(6)] and epoch(range(6)) == [4, 5]
    (files_in(tmp_path)[0].parent / "abandoned.part").touch()
    for path in files_in(tmp_path):
        os.utime(path, (1, 1))
    assert not any(cache.get(key(stale), allocate, lambda _: False) for stale in (1, 2, 3))
    assert epoch([0, 10, 11, 12]) == [10, 11, 12]
    assert epoch([0, 10, 11, 12]) == [10, 11, 12] and epoch([0, 10, 11, 12]) == []
    assert counters.total(CacheCounter.DISK_BYTES) == sum(
        p.stat().st_size for p in files_in(tmp_path)
    )
    assert len(files_in(tmp_path)) == 4


def test_a_disk_keeps_a_tenth_of_its_inodes_free(disk, new_store, monkeypatch):
    counters, others = new_store(0), 50
    cache, keeper = NodeCache(counters, disk), DiskKeeper(disk, counters)

    def statvfs(_):
        free = 100 - others - len(list(disk.files()))
        return os.statvfs_result((4096, 4096, PLENTY, PLENTY, PLENTY, 100, free, free, 0, 255))

    def hits_in_an_epoch(numbers):
        missed = [number for number in numbers if not cache.get(key(number), allocate, bool)]
        for number in missed:
            cache.put(key(number), parts(number, 32))
        keeper.tend({1: time.time() - 60})
        return len(numbers) - len(missed)

    monkeypatch.setattr(os, "fstatvfs", statvfs)
    assert [hits_in_an_epoch(range(60)) for _ in range(2)] == [0, 40]
    for file in disk.files():
        os.utime(file.name, (1, 1), dir_fd=disk.fd)
    others = 80  # Others have taken the reserve, and more.
    keeper = DiskKeeper(disk, counters)
    assert [hits_in_an_epoch(range(100, 105)) for _ in range(3)] == [0, 0, 5]
    assert statvfs(None).f_favail >= 10


@pytest.mark.parametrize("flaw", ["open", "link", "another's"])
def test_a_folder_that_is_not_private_is_refused(tmp_path, flaw, monkeypatch):
    if flaw == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    path = tmp_path / f"rpcloader-cache-{os.geteuid()}"
    if flaw == "link":
        path.symlink_to(tmp_path)
    else:
        path.mkdir()
        path.chmod(0o770 if flaw == "open" else 0o700)
    with pytest.raises(RpcLoaderError, match="--cache-dir"):
        open_private_folder(tmp_path)


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job", "job", ("max", "current", "")),
        ("2:memory:/job", "memory/job", ("limit_in_bytes", "usage_in_bytes", "total_")),
    ],
)
def test_files_that_the_kernel_can_drop_count_as_free(tmp_path, membership, folder, names):
    limit, used, prefix = names
    stat = f"shmem 300\n{prefix}active_file 100\n{prefix}inactive_file 200\n"
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "own").write_text(membership)
    for name, text in {limit: "1000", used: "950", "stat": stat}.items():
        (tmp_path / folder / f"memory.{name}").write_text(text)
    assert limits.memory_free(tmp_path, tmp_path / "own") == 350
