"""Libraries that hold generators, registries or threads of their own."""

import time

import numpy as np
import pytest
import torch

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.integrations import make_remote
from tests.scripts import output_of, write_files
from tests.toys import Made, die, first_time

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning"),
]

SAMPLES = 64


def monai_loader(workers, hook):
    from monai import data, transforms

    noise = transforms.RandGaussianNoised("x", prob=1)
    steps = transforms.Compose([transforms.Flipd("x", 0), noise, transforms.Lambda(hook)])
    dataset = data.Dataset([{"x": torch.zeros(1, 4, 4)}] * SAMPLES, steps)
    return make_remote(data.DataLoader(dataset, batch_size=4, num_workers=2), workers=workers)


def albumentations_loader(workers, hook):
    import albumentations

    steps = albumentations.Compose([albumentations.OneOf([albumentations.GaussNoise(p=1)], p=1)])
    image = np.full((8, 8, 3), 0.5, np.float32)
    dataset = Made(SAMPLES, lambda _: hook({"x": steps(image=image)["image"]}))
    return RemoteDataLoader(dataset, 4, shuffle=True, workers=workers)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("make", [monai_loader, albumentations_loader])
def test_augmentations_never_repeat_and_survive_pools_faults_and_resumes(
    nodes, tmp_path, monkeypatch, make
):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Or it would ask for its latest version.

    def loader(workers, seed=0, hook=lambda sample: time.sleep(0.005) or sample):
        made = make(workers, hook)
        torch.manual_seed(seed)
        return made

    def noise(batches):
        return [tuple(x.flatten().tolist()) for batch in batches for x in batch["x"]]

    def dying(sample):
        return die() if (tmp_path / "armed").exists() and first_time(tmp_path / "died") else sample

    # Each new pipeline has new generators, which these libraries seed from the system's entropy.
    whole = loader(nodes)
    iterator = iter(whole)
    head, state = noise([next(iterator), next(iterator)]), whole.state_dict()
    rest = noise([*iterator, *whole])
    assert len({*head, *rest, *noise(loader(nodes[0], seed=1))}) == 3 * SAMPLES
    resumed = loader(nodes[1], seed=5, hook=dying)
    resumed.lookahead = 2  # So that batches are still to be made once the fault is armed.
    resumed.load_state_dict(state)
    batches = [*resumed]
    iterator = iter(resumed)
    batches.append(next(iterator))
    (tmp_path / "armed").touch()
    assert noise([*batches, *iterator]) == rest and (tmp_path / "died").exists()


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_omegaconf_resolvers_of_the_script_and_of_a_module_that_registers_them(node, tmp_path):
    module = """
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("abs", abs)
        def size(config): return config.size
    """
    script = """
        import sys, warnings
        warnings.filterwarnings("ignore", "register_new_resolver")
        from omegaconf import OmegaConf
        from rpcloader import RemoteDataLoader
        import sizes

        OmegaConf.register_new_resolver("mul", lambda a, b: a * b)
        config = OmegaConf.create({"size": "${mul:2,${abs:-16}}"})
        print(*RemoteDataLoader([0], collate_fn=lambda _: sizes.size(config), workers=sys.argv[1]))
    """
    write_files(tmp_path, {"sizes.py": module})
    assert output_of(tmp_path, script, node) == "32\n"


def test_autoreload_reaches_loaders_and_calls(node, tmp_path):
    script = r"""
        import os, sys
        from IPython.core.interactiveshell import InteractiveShell

        shell, edits = InteractiveShell.instance(), iter(range(1, 9))

        def edit(value):
            with open("aug.py", "w") as file:
                blank = "\n" * value
                file.write(f"{blank}def f(_): return {value}\nclass C:\n def g(s): return {value}")
            later = os.path.getmtime("aug.py") + 2 * next(edits)
            os.utime("aug.py", (later, later))

        def run(cell):
            shell.run_cell(cell).raise_error()

        edit(1)
        run("%load_ext autoreload\n%autoreload 2\nimport aug, rpcloader")
        run(f"pool = rpcloader.WorkerPool({sys.argv[1]!r})\nc = aug.C()")
        run("new = lambda: rpcloader.RemoteDataLoader([0], collate_fn=both, workers=pool)")
        run("def both(_): return aug.f(0) + c.g()\nloader = new()")
        for value in (2, 3):
            run("print(both(0), *loader, *new(), pool.submit(both, 0).result())")
            edit(value)
        run("print(both(0), *loader, *new(), pool.submit(both, 0).result())\npool.close()")
    """
    assert output_of(tmp_path, script, node) == "2 2 2 2\n4 4 4 4\n6 6 6 6\n"


def test_torchios_queue_depends_on_earlier_calls_and_gives_torchs_patches(node):
    import torchio

    def queue():
        image = torchio.ScalarImage(tensor=torch.zeros(1, 9, 9, 9))
        subjects = torchio.SubjectsDataset([torchio.Subject(i=image, n=n) for n in range(8)])
        return torchio.Queue(subjects, 16, 4, torchio.UniformSampler(8))

    def origins(patches):
        return [(patch["n"], patch[torchio.LOCATION].tolist()) for patch in patches]

    options = {"batch_size": 4, "num_workers": 2, "collate_fn": origins}
    torch.manual_seed(0)
    expected = list(torch.utils.data.DataLoader(queue(), **options))
    torch.manual_seed(0)
    assert list(RemoteDataLoader(RemoteDataset(node, queue), **options)) == expected


def test_polars_threads_are_named_and_spawn_cures_them(node, tmp_path):
    import polars

    class Table:
        def __init__(self):
            self.table = polars.read_parquet(tmp_path / "table.parquet")

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.table.filter(polars.col("k") == index)["k"][0]

    with WorkerPool(node) as pool:
        frame = pool.submit(
            lambda: polars.DataFrame({"k": range(1000)}).write_parquet(tmp_path / "table.parquet")
        )
        frame.result()
        dataset = RemoteDataset(pool, Table)
        with pytest.raises(RuntimeError, match=r'started threads.*polars.*"spawn"'):
            list(RemoteDataLoader(dataset, timeout=2))
        assert list(RemoteDataLoader(dataset, None, multiprocessing_context="spawn")) == [0, 1]
