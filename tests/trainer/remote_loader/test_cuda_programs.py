"""Programs that use CUDA around the loader: in checkpoints, the dataset and training."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool, install
from tests.scripts import output_of
from tests.toys import BULKY, Augmented, Numbers, Resumable, assert_same, indices_of, through_a_file

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("done", [3, 10], ids=["mid-epoch", "last step"])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Augmented(20), lambda: {"shuffle": True}),
        (Augmented(20), lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
        (Resumable(20), lambda: {"num_workers": 2, "persistent_workers": True}),
    ],
    ids=["shuffled", "own generator", "stream"],
)
def test_a_checkpoint_may_be_loaded_onto_the_gpu(pool, dataset, options, done):
    def new_loader():
        torch.manual_seed(0)
        return RemoteDataLoader(dataset, 2, workers=pool, device="cuda", **options())

    first = new_loader()
    batches = iter(first)
    list(islice(batches, done))
    state = through_a_file(first.state_dict(), "cuda")
    expected = [*batches, *first]
    second = new_loader()
    second.load_state_dict(state)
    assert_same([*second, *second][: len(expected)], expected)


def test_such_a_checkpoint_may_be_dealt_out_again(pool):
    first, second = (RemoteDataLoader(Numbers(20), size, True, workers=pool) for size in (2, 3))
    head = indices_of(islice(first, 3))
    second.load_state_dict(through_a_file(first.state_dict(), "cuda"))
    assert sorted(head + indices_of(second)) == [*range(20)]


def shuffled(kind, batch_size=2, **options):
    generator = torch.Generator("cuda").manual_seed(1)
    return kind(Numbers(20), batch_size, shuffle=True, generator=generator, **options)


def test_with_cuda_as_the_default_device_the_order_is_torchs_and_resumes(pool):
    with torch.device("cuda"):
        theirs = shuffled(DataLoader)
        expected = indices_of([*theirs, *theirs])
        first, second = (shuffled(RemoteDataLoader, workers=pool, device="cuda") for _ in "12")
        head = list(islice(first, 3))
        second.load_state_dict(through_a_file(first.state_dict(), "cuda"))
        assert indices_of([*head, *second, *second]) == expected


def test_an_order_from_a_cuda_generator_is_not_dealt_out_again(pool):
    with torch.device("cuda"):
        first, second = (shuffled(RemoteDataLoader, size, workers=pool) for size in (2, 3))
        list(islice(first, 3))
        with pytest.raises(ValueError, match="can't be dealt out again"):
            second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_dataset_that_lies_on_the_gpu_is_sent_from_there(pool, device):
    values = torch.arange(8.0, device="cuda")
    loader = RemoteDataLoader(TensorDataset(values), 8, workers=pool, device=device)
    for _ in range(2):
        assert_same(list(loader), [[values.to(device or "cpu")]])
        values += 1


def test_a_dataset_that_is_built_on_a_nodes_gpu_needs_spawn(node):
    def on_the_gpu():
        return TensorDataset(torch.arange(4, device="cuda"))

    with RemoteDataset(node, on_the_gpu) as dataset:
        with pytest.raises(RuntimeError, match='multiprocessing_context="spawn"'):
            list(RemoteDataLoader(dataset, 2))
        loader = RemoteDataLoader(dataset, 2, multiprocessing_context="spawn")
        assert indices_of(loader) == [*range(4)]


def test_a_call_is_told_when_setup_has_used_cuda_before_the_fork(node):
    with WorkerPool(node, setup=torch.cuda.init) as pool:
        with pytest.raises(RuntimeError, match="Leave CUDA alone until the first sample or call"):
            pool.submit(torch.ones, 1, device="cuda").result()
        with pytest.raises(ValueError) as unrelated:
            pool.submit(int, "x").result()
    assert "no fork survives" not in str(unrelated.getrepr(style="native"))


def test_a_served_loader_pins(pool):
    with install(pool):
        batches = list(DataLoader(Numbers(8, BULKY), 2, num_workers=2, pin_memory=True))
    assert indices_of(batches) == [*range(8)]
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)


TRAINING = """
    import copy, gc, os, sys, torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    from rpcloader import RemoteDataLoader

    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group("nccl", store, rank=0, world_size=1, device_id=torch.device("cuda:0"))
    dataset, start = TensorDataset(torch.randn(256, 1 << 15)), torch.nn.Linear(1 << 15, 4).cuda()

    def train(kind, **options):
        module, sampler = copy.deepcopy(start), DistributedSampler(dataset)
        model = torch.nn.parallel.DistributedDataParallel(module)
        optimizer = torch.optim.SGD(model.parameters(), 1e-5)
        loader = kind(dataset, 8, sampler=sampler, pin_memory=True, **options)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for step, (x,) in enumerate(loader):
                optimizer.zero_grad()
                model(x.cuda(non_blocking=True)).square().mean().backward()
                optimizer.step()
                if step == 5:  # Forks while pinned batches are under way, as a validation does.
                    list(DataLoader(range(2), num_workers=1, collate_fn=lambda _: gc.collect()))
        return module.weight, loader

    theirs, _ = train(DataLoader)
    ours, loader = train(RemoteDataLoader, workers=sys.argv[1], device="cuda")
    print(torch.equal(ours, theirs), torch.equal(ours, start.weight))
    dist.destroy_process_group()
    batches = iter(loader)
    next(batches)  # It ends in mid-epoch, and must do so quietly.
"""


def test_training_under_nccl_ends_with_the_same_weights(node, tmp_path):
    assert output_of(tmp_path, TRAINING, node, fresh=True).split()[-2:] == ["True", "False"]


COMPILED = """
    import sys, torch
    from rpcloader import RemoteDataLoader

    class Growing:
        "Each batch needs a pinned block of a new size, or a new one of a known size."

        def __len__(self):
            return 60

        def __getitem__(self, index):
            return torch.full((int(100_000 * 1.08**index),), float(index))

    double = torch.compile(lambda x: 2 * x, backend="cudagraphs", dynamic=False)
    loader = RemoteDataLoader(Growing(), None, device="cuda", workers=sys.argv[1])
    doubled = [double(x[: 2 + n // 10].clone())[0].item() for n, x in enumerate(loader)]
    print(doubled == [2 * n for n in range(60)])
"""


def test_torch_compile_captures_its_graphs_while_batches_arrive(node, tmp_path):
    assert output_of(tmp_path, COMPILED, node, fresh=True).strip() == "True"
