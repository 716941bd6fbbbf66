"""Random draws on a GPU are seeded, saved and restored as those on the CPU are."""

from itertools import chain, islice, repeat

import pytest
import torch
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader, RemoteDataset, RemoteModule, RpcLoaderError, cached
from tests.nodes import ROOT
from tests.scripts import output_of
from tests.toys import Made, Numbers, assert_same, indices_of
from tests.trainer.remote_loader import gpu_draws


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "simulated":
        gpu_draws.simulate(monkeypatch.setattr)
    return request.param


def batches_of(loader, count):
    """Through as many epochs as that takes."""
    return list(islice(chain.from_iterable(repeat(loader)), count))


@pytest.mark.parametrize(
    ("kind", "persistent"),
    [(gpu_draws.Samples, False), (gpu_draws.Stream, False), (gpu_draws.Stream, True)],
)
def test_a_workers_draws_never_repeat_and_resume_exactly(node, gpu, kind, persistent):
    def new_loader():
        torch.manual_seed(0)
        return RemoteDataLoader(dataset, num_workers=2, persistent_workers=persistent)

    with RemoteDataset(node, gpu_draws.built_on_a_node, gpu, kind) as dataset:
        with new_loader() as first:
            batches = chain.from_iterable(repeat(first))
            head = list(islice(batches, 13))
            state = first.state_dict()
            rest = list(islice(batches, 11))
        assert len(torch.cat(head + rest).unique()) == 24
        with new_loader() as second:
            second.load_state_dict(state)
            assert_same(batches_of(second, 11), rest)


@pytest.mark.parametrize("done", [13, 20], ids=["mid-epoch", "between epochs"])
def test_a_sampler_has_torchs_order_and_resumes_exactly(node, gpu, done):
    def new_loader(kind=RemoteDataLoader, **options):
        torch.manual_seed(0)
        return kind(Numbers(20), 2, sampler=gpu_draws.Shuffle(), **options)

    expected = indices_of(batches_of(new_loader(DataLoader), 40))
    first = new_loader(workers=node)
    head, state = batches_of(first, done), first.state_dict()
    second = new_loader(workers=node)
    second.load_state_dict(state)
    assert indices_of(head + batches_of(second, 40 - done)) == expected


def test_profiling_leaves_the_generator_that_a_sampler_draws_from(node, gpu):
    torch.manual_seed(0)
    expected = gpu_draws.draw()
    torch.manual_seed(0)
    RemoteDataLoader(Numbers(20), sampler=gpu_draws.Shuffle(), workers=node).profile(1)
    assert gpu_draws.draw() == expected


def test_a_cached_function_may_set_up_the_gpu_but_not_draw_there(node, gpu):
    def load(make):
        with RemoteDataset(node, gpu_draws.built_on_a_node, gpu, Made, 2, cached(make)) as dataset:
            return [batch.item() for batch in RemoteDataLoader(dataset)]

    assert load(lambda index: torch.cuda.init() or index) == [0, 1]
    with pytest.raises(RpcLoaderError, match="the global generator of cuda"):
        load(lambda _: gpu_draws.draw())


def test_a_remote_module_does_not_repeat_its_factorys_draws(node, gpu):
    def factory():
        if gpu == "simulated":
            gpu_draws.simulate()
        module = torch.nn.Identity()
        module.drawn = gpu_draws.draw()
        return module

    with RemoteModule(node, factory) as remote:
        assert remote.run(lambda module: gpu_draws.draw() != module.drawn)


INLINE = """
    import sys, torch
    from rpcloader import RemoteDataLoader, RemoteDataset

    _, root, node, gpu = sys.argv
    sys.path.append(root)
    from tests.trainer.remote_loader import gpu_draws

    def run(dataset, **options):
        torch.manual_seed(0)
        batches = list(RemoteDataLoader(dataset, **options))
        print(torch.cat(batches).tolist(), gpu_draws.draw())

    if gpu == "simulated":
        gpu_draws.simulate()
    for _ in ("before this process has set up CUDA", "and after"):
        run(gpu_draws.Samples(), workers="inline")
    run(RemoteDataset(node, gpu_draws.built_on_a_node, gpu, gpu_draws.Samples))
"""


def test_inline_draws_as_a_node_does_and_leaves_the_trainers_generator(node, gpu, tmp_path):
    before, after, remote = output_of(tmp_path, INLINE, ROOT, node, gpu).splitlines()
    assert before == after == remote
