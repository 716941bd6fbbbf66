"""Alone, this imports Accelerate after its first loader. As two ranks, before."""

import importlib
import shutil
import sys
from functools import partial
from itertools import islice

import psutil
import torch
from torch.utils.data import DataLoader, Subset

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from tests.integrations import ranks
from tests.integrations.page import run_snippet
from tests.integrations.samples import BATCH, SIZE, Numbers, Stream
from tests.integrations.trace import Trace

SKIPPED = 3


def make_accelerator(**options):
    from accelerate import Accelerator, DataLoaderConfiguration

    torch.manual_seed(0)
    return Accelerator(
        cpu=not torch.cuda.is_available(), dataloader_config=DataLoaderConfiguration(**options)
    )


def import_order(job):
    if job.world_size > 1:
        importlib.import_module("accelerate")
    RemoteDataLoader(range(1), workers=job.nodes)
    yield "imported first", "accelerate" in sys.modules


def map_style(job):
    for done in (0, SKIPPED):
        trace, model = job.trace(), torch.nn.Linear(1, 1)
        run_snippet(
            "Accelerate",
            nodes=job.nodes,
            train_set=Numbers(trace.witness),
            accelerator=make_accelerator(),
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            batches_done=done,
            train_step=trace.step,
        )
        yield "skipped" if done else "plain dataset", trace

    # The reference: Accelerate over torch's own loader, which must stay as it is.
    trace = job.trace(loads=False)
    local = make_accelerator().prepare(DataLoader(Numbers(trace.witness), BATCH, shuffle=True))
    yield "torch", (trace.run(local), type(local.base_dataloader))


def handles(job):
    accelerator, trace = make_accelerator(), job.trace()
    dataset = RemoteDataset(job.nodes, Numbers, trace.witness)
    options = {"timeout": 60, "prefetch_factor": 3, "lookahead": 9, "persistent_workers": True}
    loader = RemoteDataLoader(dataset, BATCH, shuffle=True, device_transform=_negate, **options)
    prepared = accelerator.prepare(loader)
    yield "handle", trace.run(prepared).run(prepared)
    rebuilt = (prepared, accelerator.skip_first_batches(prepared, 1))
    names = [*options, "num_workers"]
    yield "options", [{name: getattr(each, name) for name in names} for each in (loader, *rebuilt)]
    yield "batches counted", loader.stats()["batches"]

    trace = job.trace()
    wrapper = Subset(RemoteDataset(job.nodes, Numbers, trace.witness), range(SIZE))
    yield "wrapper", trace.run(accelerator.prepare(DataLoader(wrapper, BATCH)))

    trace = job.trace()
    loader = RemoteDataLoader(Numbers(trace.witness), BATCH, workers=job.nodes, prefetch_factor=3)
    yield "unprepared", trace.run(accelerator.skip_first_batches(loader, SKIPPED))


def _negate(batch):
    return batch | {"x": -batch["x"]}


def streams(job):
    for dispatch in (True, False):
        accelerator = make_accelerator(dispatch_batches=dispatch)
        trace = job.trace(loads=job.rank == 0 or not dispatch)
        dataset = Stream(trace.witness)
        if dispatch:
            dataset = RemoteDataset(job.nodes, Stream, trace.witness)
        loader = RemoteDataLoader(dataset, BATCH, num_workers=2, workers=job.nodes)
        prepared = accelerator.prepare(loader)
        trace.run(prepared).run(prepared)
        prepared.set_epoch(0)
        skipped = Trace(trace.witness, loads=False)
        skipped.run(accelerator.skip_first_batches(prepared, SKIPPED))
        yield f"stream dispatch={dispatch}", (trace, skipped.indices)


def stateful(job):
    def prepare(trace):
        accelerator = make_accelerator(use_stateful_dataloader=True)
        dataset = Numbers(trace.witness)
        loader = RemoteDataLoader(dataset, BATCH, shuffle=True, workers=job.nodes)
        return accelerator, accelerator.prepare(loader)

    whole, resumed = job.trace(), job.trace()
    accelerator, prepared = prepare(whole)
    batches = iter(prepared)
    whole.run(islice(batches, SKIPPED))
    # Ranks that share a folder race to write the loader's state, and all load the winner's.
    folder = accelerator.save_state(job.folder / f"state{job.rank}")
    accelerator.wait_for_everyone()
    if job.rank:
        shutil.copy(job.folder / "state0" / "dl_state_dict.bin", folder)
    whole.run(batches)
    accelerator, prepared = prepare(resumed)
    accelerator.load_state(folder)
    yield "stateful", (whole, resumed.run(prepared))

    refusal = None
    try:
        accelerator.prepare(RemoteDataLoader(Stream(None), num_workers=1, workers=job.nodes))
    except ValueError as error:
        refusal = str(error)
    yield "stateful dispatch", refusal


class Model(torch.nn.Module):
    def __init__(self, trace):
        super().__init__()
        self.layer, self.trace = torch.nn.Linear(1, 1), trace

    def forward(self, x, index):
        self.trace.step({"x": x, "index": index})
        return {"loss": self.layer(x).sum()}


def trainer(job):
    from transformers import TrainingArguments

    args = TrainingArguments(
        job.folder / "trainer",
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        num_train_epochs=2,
        save_steps=SKIPPED,
        dataloader_pin_memory=torch.cuda.is_available(),
        disable_tqdm=True,
        report_to=[],
    )
    # One node, since each has to import transformers.
    trace = job.trace()
    make_dataset = partial(Numbers, trace.witness, imports=["transformers.data.data_collator"])
    names = {"nodes": job.nodes[job.rank], "make_dataset": make_dataset, "args": args}
    scope = run_snippet("transformers", model=Model(trace), checkpoint=None, **names)
    yield "trainer", trace

    dataset, first = scope["dataset"], scope["trainer"]
    dataset.witness = (trace := job.trace()).witness
    again = type(first)(Model(trace), args, train_dataset=dataset)
    again.train(resume_from_checkpoint=str(job.folder / "trainer" / f"checkpoint-{SKIPPED}"))
    yield "trainer resumed", trace

    dataset.witness = (trace := job.trace()).witness
    again.model.trace = trace
    for _ in range(2):
        again.evaluate(dataset)
    yield "trainer evaluated", trace


def repeated(job):
    """As a Trainer does for each evaluation."""
    accelerator, trace = make_accelerator(), job.trace()
    # These batches differ between nodes on purpose.
    dataset = RemoteDataset(WorkerPool(job.nodes, verify=False), Numbers, trace.witness)
    templates = set()
    for _ in range(4):
        for batch in accelerator.prepare(DataLoader(dataset, BATCH, collate_fn=_parent_of_worker)):
            templates.add(batch)
    yield "templates", templates


def _parent_of_worker(samples):
    return psutil.Process().ppid()


if __name__ == "__main__":
    ranks.main(import_order, map_style, handles, streams, stateful, repeated, trainer)
