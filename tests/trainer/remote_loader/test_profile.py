"""`loader.profile()` on pipelines whose slow part is known."""

import json
import time

import numpy as np
import pytest
import torch

from rpcloader import RemoteDataLoader
from tests.toys import BULKY, Augmented, Made, Sharded, assert_same, draws

SLOW_S = 0.02


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Blur(torch.nn.Module):
    def forward(self, sample):
        until = time.thread_time() + SLOW_S
        while time.thread_time() < until:
            pass
        return sample


class Flip:
    def __call__(self, sample):
        return sample


def read_file():
    time.sleep(SLOW_S / 2)


class Pictures(Augmented):
    transform = Compose(Flip(), Blur())

    def __getitem__(self, index):
        read_file()
        return self.transform(super().__getitem__(index))


@pytest.fixture(scope="module")
def profile(pool):
    return RemoteDataLoader(Pictures(width=BULKY), 2, shuffle=True, workers=pool).profile()


def test_it_finds_the_slow_transform_and_tells_running_from_waiting(profile):
    rows = {(row.stage, row.name): row for row in profile.rows}
    blur, reading = rows["transform", "Blur"], rows["reading", "read_file"]
    assert profile.samples == 16 and max(profile.rows, key=lambda row: row.running_s) is blur
    assert SLOW_S * 0.9 < blur.running_s < 1.5 * SLOW_S
    assert reading.waiting_s > 0.9 * SLOW_S / 2 > 5 * reading.running_s
    assert rows["transform", "Compose"].running_s < SLOW_S / 5
    assert {"collating", "coding", "transfer"} <= {stage for stage, _ in rows}
    assert ("transform", "Flip") in rows and rows["transfer", "network"].waiting_s > 0


def test_it_prints_as_a_short_table(profile):
    lines = str(profile).splitlines()
    assert len(lines) <= 15 and lines[0].endswith("ms a sample, over 16 samples")
    assert any(line.split()[:2] == ["transform", "Blur"] for line in lines)


def test_its_trace_has_a_track_for_each_worker_and_the_trainers_waits(profile, nodes, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert names == {"trainer", *nodes} and len(tracks) == 1 + 4
    assert {(e["pid"], e["tid"]) for e in slices} == tracks
    assert sum(e["name"] == "Blur" for e in slices) == 16
    ends = {e["name"]: e["ts"] + e["dur"] for e in slices}
    assert all(ends[f"batch {n}"] <= ends[f"wait for batch {n}"] + 1 for n in range(8))


@pytest.mark.parametrize(
    ("dataset", "options"), [(Augmented(12), {"shuffle": True}), (Sharded(12), {"num_workers": 2})]
)
def test_it_disturbs_neither_epochs_nor_seeds(pool, dataset, options):
    def run(look):
        torch.manual_seed(0), np.random.seed(0)
        loader, seen = RemoteDataLoader(dataset, 4, workers=pool, **options), []
        for _ in range(2):
            look(loader)
            for batch in loader:
                look(loader)
                seen.append((batch, draws()[:2]))
        return seen, loader.stats()["batches"]

    assert_same(run(lambda loader: loader.profile(20).samples == 12 or 1 / 0), run(id))


def test_with_skip_errors_it_leaves_out_batches_that_fail(pool):
    loader = RemoteDataLoader(Made(8, lambda i: 1 // (i - 1)), 2, workers=pool, skip_errors=1)
    assert "over 6 samples" in str(loader.profile())
    with pytest.raises(ZeroDivisionError):
        loader.profile(batches=1)


def test_a_bad_count_is_refused(pool):
    with pytest.raises(ValueError, match="at least 1"):
        RemoteDataLoader(Augmented(), workers=pool).profile(0)


def test_waits_show_in_torchs_profiler(pool):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        list(RemoteDataLoader(Augmented(3), workers=pool))
    assert sum(e.name.startswith("enumerate(DataLoader)#") for e in profiler.events()) == 4


def test_what_only_a_workers_first_sample_costs_is_left_out(node):
    class Lazy(Augmented):
        def __getitem__(self, index):
            if not vars(self).get("is_open"):
                self.is_open = time.sleep(0.5) or True
            return super().__getitem__(index)

    rows = RemoteDataLoader(Lazy(2), workers=node).profile().rows
    assert all(row.waiting_s < 0.2 for row in rows)
