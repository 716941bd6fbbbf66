"""Libraries whose threads, caches or sinks a forked worker would have inherited."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader
from tests.scripts import output_of, write_files

pytestmark = pytest.mark.libraries


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")
def test_monais_smart_cache_replaces_its_items_as_with_torch(node):
    from monai import data, transforms

    def epochs(make_loader):
        items = [{"x": np.full(1, number, np.float32)} for number in range(8)]
        scale = transforms.ScaleIntensityd("x", None, None, factor=1)
        dataset = data.SmartCacheDataset(items, scale, 0.5, 4, shuffle=False, progress=False)
        loader, seen = make_loader(dataset), []
        dataset.start()
        try:
            for _ in range(3):
                seen.append([float(batch["x"]) for batch in loader])
                dataset.update_cache()
        finally:
            dataset.shutdown()
        return seen

    expected = [[0, 2, 4, 6], [4, 6, 8, 10], [8, 10, 12, 14]]
    assert epochs(lambda dataset: DataLoader(dataset, num_workers=1)) == expected
    assert epochs(lambda dataset: RemoteDataLoader(dataset, workers=node)) == expected


@pytest.mark.timeout(300)
def test_a_hugging_face_stream_gets_its_epoch_in_persistent_workers(node):
    import datasets

    def epochs(kind, **options):
        rows = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(num_shards=4)
        rows = rows.shuffle(seed=0, buffer_size=4)
        loader = kind(rows, 4, num_workers=2, persistent_workers=True, **options)
        return [rows.set_epoch(n) or [b["x"].tolist() for b in loader] for n in (0, 1, 2, 0)]

    expected = epochs(DataLoader)
    assert expected[0] != expected[1]
    assert epochs(RemoteDataLoader, workers=node) == expected


def test_numba_caches_a_sent_module_by_the_text_that_was_sent(start_node, tmp_path):
    module = """
        import numba

        FACTOR = %d

        @numba.njit(cache=True)
        def scaled(x):
            return FACTOR * x

        def collate(batch):
            return scaled(batch[0]), sum(scaled.stats.cache_hits.values())
    """
    script = """
        import os, sys, fast, rpcloader
        # The node lacks the file, once its source has been read.
        pool = rpcloader.WorkerPool(sys.argv[1], setup=lambda: os.remove("fast.py"))
        print(*rpcloader.RemoteDataLoader([5], collate_fn=fast.collate, workers=pool))
    """
    node = start_node(env={"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}, fresh=True)
    printed = []
    for factor in (2, 2, 30):
        write_files(tmp_path, {"fast.py": module % factor})
        printed.append(output_of(tmp_path, script, node.address))
    assert [text.split()[0] for text in printed] == ["(10,", "(10,", "(150,"]
    assert printed[1] == "(10, 1)\n"


def test_logurus_records_reach_the_trainers_sinks_and_no_others(node, tmp_path):
    noisy = """
        from loguru import logger

        logger.remove(0)
        logger.add("of_module.log", format="{message}", level="WARNING")

        def look(row):
            logger.debug("unwanted")
            logger.bind(row=row).warning("row {{{}}}", row)
    """
    muted = "from loguru import logger\nlook = lambda: logger.error('disabled')"
    write_files(tmp_path, {"noisy.py": noisy, "muted.py": muted})
    script = """
        import sys, muted, noisy, rpcloader
        from loguru import logger

        def collate(batch):
            noisy.look(batch[0])
            muted.look()
            logger.success("done", row=-1)

        logger.disable("muted")
        logger.add("all.log", format="{level} {name}:{function} {extra[row]} {message}", level=20)
        list(rpcloader.RemoteDataLoader([7], collate_fn=collate, workers=sys.argv[1]))
    """
    assert output_of(tmp_path, script, node) == ""
    assert (tmp_path / "all.log").read_text().splitlines() == [
        f"WARNING noisy:look 7 [{node}] row {{7}}",
        f"SUCCESS __main__:collate -1 [{node}] done",
    ]
    assert (tmp_path / "of_module.log").read_text() == f"[{node}] row {{7}}\n"
