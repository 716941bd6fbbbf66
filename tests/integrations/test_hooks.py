"""make_remote, the warnings, and the hooks against stand-ins for a framework that has changed."""

import functools
import inspect
import re
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, StackDataset, Subset

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning
from rpcloader.integrations import accelerate, lightning, make_remote, timm
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.patch_function import intercept
from tests.integrations.page import run_snippet, snippets
from tests.integrations.samples import BATCH, SIZE, Numbers, Witness
from tests.integrations.trace import Trace, assert_whole_epochs


@pytest.fixture
def trace(tmp_path):
    return Trace(Witness(tmp_path))


@pytest.fixture
def handle(nodes, trace):
    with RemoteDataset(nodes, Numbers, trace.witness) as dataset:
        yield dataset


def module_of(source):
    module = types.ModuleType("framework")
    exec(source, vars(module))
    return module


def test_make_remote_keeps_the_samplers_and_options(nodes, trace):
    dataset = Numbers(trace.witness)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    plain = DataLoader(dataset, BATCH, sampler=sampler, num_workers=1, timeout=60)
    with run_snippet("Any other library", loader=plain, nodes=nodes)["loader"] as loader:
        loader.sampler.set_epoch(3)
        assert_whole_epochs(trace.run(loader))
    assert trace.indices == list(sampler)
    assert (loader.batch_size, loader.timeout, len(loader)) == (BATCH, 60, SIZE // BATCH)


def test_make_remote_replaces_the_loader_inside_a_wrapper(nodes):
    wrapper = types.SimpleNamespace(inner=DataLoader(range(3), batch_size=None))
    assert make_remote(wrapper, workers=nodes, lookahead=1) is wrapper
    with wrapper.inner as loader:
        assert list(loader) == [0, 1, 2]
    again = make_remote(loader, timeout=5)
    assert (again.workers, again.lookahead, again.timeout) == (nodes, 1, 5)


def test_make_remote_refuses_what_is_no_loader_and_other_batches():
    with pytest.raises(TypeError, match="list is not a DataLoader"):
        make_remote([1, 2])
    with pytest.raises(TypeError, match="can't set batch_size"):
        make_remote(DataLoader(range(3)), batch_size=2)


def test_a_plain_loader_over_a_handle_is_right_and_warns_once_that_it_blocks(handle):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RpcLoaderWarning)
        assert handle[5]["index"] == 5
        assert not caught
        batches = list(DataLoader(handle, SIZE // 2))
    assert [index for batch in batches for index in batch["index"]] == list(range(SIZE))
    assert ["make_remote" in str(warning.message) for warning in caught] == [True]


def test_handles_are_found_inside_wrappers(handle):
    class Untyped:
        def __init__(self, inner):
            self.inner, self.cycle = inner, self

        def __getitem__(self, index):
            return self.inner[index]

    local = Numbers(None)
    for dataset, expected in ((handle, True), (local, False)):
        assert holds_handle(ConcatDataset([local, Subset(dataset, [0])])) is expected
        assert holds_handle(StackDataset(x=local, y=dataset)) is expected
        assert holds_handle(Untyped(Untyped(dataset))) is expected


def test_a_hook_reaches_earlier_imports_once_and_keeps_the_signature():
    module = module_of("def build(loader, size=2, *, shuffle=True): return loader, size, shuffle")
    imported_earlier, signature = module.build, inspect.signature(module.build)
    for _ in range(2):
        intercept(module, "build", "loader", lambda build, call: [build(**call.arguments)])
    assert imported_earlier("x", shuffle=False) == [("x", 2, False)]
    assert inspect.signature(module.build) == signature
    with pytest.raises(TypeError, match=r"build\(\) missing 1 required"):
        module.build()


def test_a_hook_goes_beneath_a_decorator():
    module = module_of("def build(loader): return loader")
    inner = module.build
    module.build = functools.wraps(inner)(lambda *args: ("decorated", inner(*args)))
    for _ in range(2):
        intercept(module, "build", "loader", lambda build, call: [build(*call.args)])
    assert module.build(1) == ("decorated", [1])


@pytest.mark.parametrize("source", ["", "def create_loader(data): ...", "class create_loader: ..."])
def test_a_function_that_has_changed_gives_a_warning(source):
    with pytest.warns(RpcLoaderWarning, match=r"framework\.create_loader .*make_remote"):
        timm.install(module_of(source))


def test_a_result_that_has_changed_gives_a_warning(handle):
    module = module_of(
        "def create_loader(dataset): return 'new'\n"
        "def prepare_data_loader(dataloader): return 'new'\n"
        "def skip_first_batches(dataloader): return 'new'\n"
    )
    timm.install(module)
    accelerate.install(module)
    loader = RemoteDataLoader(handle)
    for build, given in (
        (module.create_loader, handle),
        (module.prepare_data_loader, loader),
        (module.skip_first_batches, loader),
    ):
        with pytest.warns(RpcLoaderWarning, match="unknown loader.*make_remote"):
            assert build(given) == "new"


def test_a_state_that_was_loaded_before_prepare_is_kept(handle):
    module = module_of(
        "from torch.utils.data import DataLoader\n"
        "def prepare_data_loader(dataloader): return DataLoader(dataloader.dataset, 32)\n"
        "def skip_first_batches(dataloader): ...\n"
    )
    accelerate.install(module)
    first, second = RemoteDataLoader(handle, 32), RemoteDataLoader(handle, 32)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [int(batch["index"][0]) for batch in module.prepare_data_loader(second)] == [32, 64]


def test_every_snippet_on_the_page_is_run_by_a_test():
    source = "".join(path.read_text() for path in Path(__file__).parent.rglob("*.py"))
    run = set(re.findall(r'run_snippet\(\s*"([^"]+)"', source))
    assert sorted(heading for heading, _ in snippets()) == sorted(run)


def test_an_older_accelerate_does_not_edit_our_state(handle):
    module = module_of(
        "from torch.utils.data import DataLoader\n"
        "class Adapter:\n"
        "    def __init__(self, loader): self.base = DataLoader(loader.dataset, 32)\n"
        "    def adjust_state_dict_for_prefetch(self): self.dl_state_dict['_num_yielded'] -= 1\n"
        "def prepare_data_loader(dataloader, use_stateful_dataloader): return Adapter(dataloader)\n"
        "def skip_first_batches(dataloader): ...\n"
    )
    accelerate.install(module)
    prepared = module.prepare_data_loader(RemoteDataLoader(handle, 32), True)
    prepared.adjust_state_dict_for_prefetch()
    assert prepared.dl_state_dict["version"] == 3


def test_a_resume_under_an_old_lightning_gets_one_warning(handle, monkeypatch):
    old = types.ModuleType("old")
    old.__version__ = "2.4.0"
    monkeypatch.setitem(sys.modules, "old", old)
    lightning.install(old)
    source = "class Loop:\n    def reset(self, loader): return iter(loader)"
    names = {"__name__": "old.loops.fit_loop"}
    exec(source, names)
    loader, loop = RemoteDataLoader(handle, 32), names["Loop"]()
    parts = mock.MagicMock(restarting=True, _combined_loader=mock.Mock(flattened=[loader]))
    for name in ("restarting", "_combined_loader", "epoch_loop", "epoch_progress", "trainer"):
        setattr(loop, name, getattr(parts, name))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(RpcLoaderWarning, match=r"Lightning 2\.4\.0.*upgrade") as caught:
        loop.reset(loader), loop.reset(loader)
    assert len(caught) == 1
