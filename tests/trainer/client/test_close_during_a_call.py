"""close() may come at any line of a call, from another thread or from a signal handler."""

import gc
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import rpcloader
from rpcloader import RemoteDataLoader, RemoteDataset, RemoteModule, RpcLoaderError, WorkerPool
from rpcloader.trainer.epochs.checkpoint_format import unpack
from rpcloader.trainer.scheduling.records import ReceivedResult
from tests.nodes import wait_until
from tests.toys import Augmented, Numbers, Sharded, assert_same, await_file

PACKAGE = Path(rpcloader.__file__).parent
CALLERS_CODE = tuple(
    str(PACKAGE / folder)
    for folder in (
        "compute/on_trainer",
        "trainer/client",
        "trainer/epochs",
        "trainer/remote_dataset",
        "trainer/remote_loader",
    )
)
CLOSED = object()
LOADERS = {
    "map-style": lambda: (Augmented(6), {"shuffle": True, "lookahead": 1}),
    "streams": lambda: (Sharded(6), {"num_workers": 2}),
}


def everywhere(*values):
    """A case that tries every line and takes a minute, where the others try one function's."""
    return pytest.param(*values, None, marks=[pytest.mark.soak, pytest.mark.timeout(600)])


def attempts(function):
    """Yields `attempt(call, close)` until `close` has run before each line that `call` reaches.

    An attempt returns the call's result, or CLOSED if the call said so.
    """
    tried = set()

    def attempt(call, close):
        before, pid = len(tried), os.getpid()

        def trace(frame, event, _):
            code = frame.f_code
            # The fork that checks the nodes inherits this function.
            is_ours = code.co_filename.startswith(CALLERS_CODE) and os.getpid() == pid
            if len(tried) > before or not is_ours or function not in (None, code.co_name):
                return None
            if event == "line" and (code, frame.f_lineno) not in tried:
                tried.add((code, frame.f_lineno))
                close()
            return trace

        sys.settrace(trace)
        try:
            return call()
        except RpcLoaderError as error:
            assert "has been closed" in str(error)
            return CLOSED
        except SystemExit:
            return CLOSED
        finally:
            sys.settrace(None)

    for count in itertools.count(1):
        yield attempt
        if len(tried) < count:
            assert tried, f"the call no longer goes through {function}"
            return


def close(what, resource, pool):
    if what == "pool":
        pool.close()
        return
    resource.close()
    pool.submit(int).result()  # The I/O thread has acted on it by then.
    if what == "itself, and exit":
        sys.exit()


@pytest.mark.parametrize(
    ("what", "function"), [("itself", "exchange"), everywhere("itself"), everywhere("pool")]
)
def test_a_module_gives_its_result_or_says_that_it_is_closed(node, what, function):
    for attempt in attempts(function):
        with WorkerPool(node) as pool, RemoteModule(pool, nn.ReLU) as remote:
            result = attempt(partial(remote, torch.ones(())), partial(close, what, remote, pool))
            assert result is CLOSED or result == 1


READS = {
    "index": lambda numbers: numbers[1],
    "fetch": lambda numbers: numbers.fetch(1).result(),
    "method": lambda numbers: numbers.index(1),
    "change": lambda numbers: [numbers.apply(list.reverse), numbers[1]][1],
}


@pytest.mark.parametrize(
    ("what", "read", "function"),
    [
        ("pool", "index", "exchange"),
        ("itself", "fetch", "deployment"),
        ("itself", "change", "change"),
        *itertools.starmap(everywhere, itertools.product(["itself", "pool"], READS)),
    ],
)
def test_a_dataset_gives_its_sample_or_says_that_it_is_closed(node, what, read, function):
    for attempt in attempts(function):
        with WorkerPool(node) as pool, RemoteDataset(pool, list, range(3)) as numbers:
            result = attempt(partial(READS[read], numbers), partial(close, what, numbers, pool))
            assert result in (CLOSED, 1)


def new_loader(kind, workers):
    torch.manual_seed(0)
    dataset, options = LOADERS[kind]()
    return RemoteDataLoader(dataset, 2, workers=workers, **options)


def rest_of(kind, state):
    resumed = new_loader(kind, "inline")
    resumed.load_state_dict(state)
    return list(resumed)


@pytest.mark.parametrize(
    ("what", "kind", "delivered", "function"),
    [
        ("itself", "map-style", 1, "next_ready"),
        ("pool", "map-style", 1, "_prepare"),
        ("itself, and exit", "map-style", 0, "first_draws"),
        ("itself, and exit", "streams", 1, "_stop_reading"),
        *itertools.starmap(
            everywhere, itertools.product(["itself", "itself, and exit", "pool"], LOADERS, [0, 1])
        ),
    ],
)
def test_a_loader_neither_ends_early_nor_loses_its_place(node, what, kind, delivered, function):
    expected = list(new_loader(kind, "inline"))
    for attempt in attempts(function):
        with WorkerPool(node) as pool, new_loader(kind, pool) as loader:
            iterator = iter(loader)
            batches = [next(iterator) for _ in range(delivered)]
            batch = attempt(iterator.__next__, partial(close, what, loader, pool))
            batches += [] if batch is CLOSED else [batch]
            assert_same(batches + rest_of(kind, loader.state_dict()), expected)


@pytest.mark.parametrize(
    ("what", "function"), [("itself", "_start"), everywhere("itself"), everywhere("pool")]
)
def test_a_state_that_is_being_saved_is_right(node, what, function):
    expected = list(new_loader("streams", "inline"))
    for attempt in attempts(function):
        with WorkerPool(node) as pool, new_loader("streams", pool) as loader:
            iterator = iter(loader)
            first = next(iterator)
            state = attempt(loader.state_dict, partial(close, what, loader, pool))
            state = loader.state_dict() if state is CLOSED else state
            assert_same([first, *rest_of("streams", state)], expected)


@pytest.mark.parametrize(
    ("kind", "function"), [("streams", "_carry_out"), *map(everywhere, LOADERS)]
)
def test_an_inline_loader_keeps_its_place_too(kind, function):
    expected = list(new_loader(kind, "inline"))
    for attempt in attempts(function):
        with WorkerPool("inline") as pool, new_loader(kind, pool) as loader:
            batch = attempt(iter(loader).__next__, loader.close)
            batches = [] if batch is CLOSED else [batch]
            assert_same(batches + rest_of(kind, loader.state_dict()), expected)


def hang(folder, _):
    (folder / "started").touch()
    await_file(folder / "never")


def assert_close_breaks_off(call, resource, folder):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(call)
        wait_until((folder / "started").exists)
        resource.close()
        with pytest.raises(RpcLoaderError, match="has been closed"):
            result.result()


def test_closing_a_loader_breaks_off_its_wait(node, tmp_path):
    loader = RemoteDataLoader(Numbers(1, hook=partial(hang, tmp_path)), workers=node)
    assert_close_breaks_off(iter(loader).__next__, loader, tmp_path)


def test_closing_a_dataset_breaks_off_a_change(node, tmp_path):
    dataset = RemoteDataset(node, Numbers)
    assert_close_breaks_off(partial(dataset.apply, partial(hang, tmp_path)), dataset, tmp_path)


def test_a_loader_that_is_closed_before_it_has_workers_gets_none(node):
    def indices():
        loader.close()
        yield from range(4)

    loader = RemoteDataLoader(Numbers(), sampler=indices(), workers=node)
    with pytest.raises(RpcLoaderError, match="has been closed"):
        next(iter(loader))


def test_a_state_saved_on_another_thread_does_not_uncover_a_read(node):
    def indices():
        yield from range(2)
        saving.__exit__(None, None, None)
        loader.close()
        yield from range(2, 5)

    loader = RemoteDataLoader(Numbers(), sampler=indices(), workers=node, lookahead=0)
    iterator = iter(loader)
    next(iterator), next(iterator)
    saving = iterator.kept_open()
    saving.__enter__()
    with pytest.raises(RpcLoaderError, match="has been closed"):
        next(iterator)
    assert unpack(loader.state_dict())["draws"]["drawn"] == 3


@pytest.mark.parametrize("in_order", [True, False])
def test_closing_a_pool_frees_the_batches_that_were_waiting(node, in_order):
    def held():
        return sum(type(each) is ReceivedResult for each in gc.get_objects())

    gc.collect()
    before, pool = held(), WorkerPool(node, verify=False)  # The probes' results would count.
    iterator = iter(RemoteDataLoader(Numbers(), workers=pool, in_order=in_order))
    next(iterator)
    wait_until(lambda: held() > before + 2)
    pool.close()
    wait_until(lambda: gc.collect() is not None and held() <= before)


def test_closing_a_pool_after_the_last_batch_lets_the_loop_end(node):
    pool = WorkerPool(node)
    iterator = iter(RemoteDataLoader(Numbers(2), workers=pool))
    next(iterator), next(iterator)
    pool.close()
    assert list(iterator) == []
