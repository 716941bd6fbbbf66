import copy
import importlib
import pickle
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcloader import RemoteModule, RpcLoaderError, WorkerPool
from tests.compute.models import Calling, Versioned, gradients, hold, holders, mlp
from tests.nodes import wait_until
from tests.scripts import output_of


def test_a_seed_gives_the_weights_that_it_gives_locally(pool):
    def build(middle):
        torch.manual_seed(3)
        random.seed(3)
        model = nn.Sequential(nn.Linear(4, 4), middle(), middle(), nn.Linear(4, 4))
        return model.state_dict(), random.random()

    def factory(inputs, *, bias):
        return nn.Linear(inputs, random.randint(1, 100), bias=bias)

    remote = build(lambda: RemoteModule(pool, factory, (4,), {"bias": False}))
    assert_close(remote, build(lambda: factory(4, bias=False)))


def test_dropout_differs_between_modules_and_from_the_trainers(pool):
    x = torch.ones(200)
    one, two = RemoteModule(pool, nn.Dropout), RemoteModule(pool, nn.Dropout)
    masks = [one(x), one(x), two(x), nn.Dropout()(x)]
    assert len({tuple(mask.tolist()) for mask in masks}) == 4


def test_only_a_forward_that_draws_moves_the_trainers_generator(twins):
    _, remote = twins(Calling(lambda self, draw: torch.rand(4) if draw else None))
    before, noise = torch.get_rng_state(), set()
    for _ in range(2):
        remote(False)
        noise.add(remote.run(lambda _: torch.rand(1).item()))
    assert torch.equal(torch.get_rng_state(), before) and len(noise) == 2
    first = remote(True)
    with ThreadPoolExecutor(4) as threads:
        assert len({tuple(draw.tolist()) for draw in threads.map(remote, [True] * 8)}) == 8
    torch.set_rng_state(before)
    assert torch.equal(remote(True), first)


def test_bad_arguments(pool):
    with pytest.raises(TypeError, match="not a str"):
        RemoteModule(pool, "Linear")
    with pytest.raises(TypeError, match="not an instance"):
        RemoteModule(pool, nn.ReLU(), (1,))
    with pytest.raises(TypeError, match=r"dict returned a dict, not an nn\.Module"):
        RemoteModule(pool, dict)
    with pytest.raises(TypeError, match="in_features"):
        RemoteModule(pool, nn.Linear)


def test_train_and_eval_through_a_parent(twins):
    local, remote = twins(mlp().eval())
    assert not remote.training
    x = torch.randn(5, 4)
    for modes in ([], [True], [False, True, False], [True, False, True]):
        for mode in modes:
            nn.Sequential(local, remote).train(mode)
        assert_close(remote(x), local(x))
    assert_close(remote.state_dict(), local.state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "owner",
    [lambda m: m, nn.Sequential, lambda m: torch.optim.SGD(m.parameters(), foreach=True)],
    ids=["itself", "parent", "local optimizer"],
)
def test_zero_grad_reaches_the_node_once(twins, owner, set_to_none):
    local, remote = twins(mlp())
    x = torch.randn(5, 4)
    for zero in (False, True, False, True):
        for module in (local, remote):
            module(x).square().sum().backward()
            if zero:
                owner(module).zero_grad(set_to_none)
        assert_close(remote.run(gradients), gradients(local))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_clipping_to_almost_nothing_is_not_taken_for_zeroing(twins, dtype):
    _, remote = twins(nn.Linear(4, 4, dtype=dtype))
    remote(torch.ones(4, dtype=dtype)).sum().backward()
    nn.utils.clip_grad_norm_(remote.parameters(), 1e-20)
    assert remote.run(gradients)["bias"] is not None


def scale_by_hand(weights):
    weights = list(weights)
    total = sum(weight.grad.data.norm(2) ** 2 for weight in weights).sqrt()
    for weight in weights:
        weight.grad /= total
        weight.grad.detach().mul_(3)
    return total


@pytest.mark.parametrize(
    "clip",
    [
        lambda weights: nn.utils.clip_grad_norm_(weights, 0.1),
        lambda weights: nn.utils.clip_grad_norm_(weights, 0.1, "inf"),
        lambda weights: nn.utils.clip_grad_value_(weights, 0.01),
        scale_by_hand,
    ],
)
def test_clipping_a_parents_parameters_covers_the_remote_ones(twins, clip):
    local, remote = twins(mlp())
    first, x = nn.Linear(4, 4), torch.randn(5, 4).double()
    whole, split = nn.Sequential(copy.deepcopy(first), local), nn.Sequential(first, remote)
    for model in (whole, split):
        model.double()(x).square().sum().backward()
    assert_close(clip(split.parameters()), clip(whole.parameters()))
    assert_close([gradients(first), remote.run(gradients)], [gradients(part) for part in whole])


@pytest.mark.parametrize("remote_layer", [0, 1, "both"])
def test_a_weight_that_is_tied_across_the_boundary_is_refused(pool, remote_layer):
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    layers[1].weight = layers[0].weight
    parts = [
        RemoteModule(pool, m) if remote_layer in (i, "both") else m for i, m in enumerate(layers)
    ]
    with pytest.raises(RpcLoaderError, match="copy of a weight"):
        nn.Sequential(*parts)(torch.ones(4)).sum().backward()


def test_the_original_may_be_trained_apart_or_beside_a_frozen_copy(pool):
    student, x = nn.Linear(4, 4), torch.ones(4)
    remote = RemoteModule(pool, student)
    for loss in (student(x).sum(), remote(x).sum()):
        loss.backward()
    assert_close(remote.run(gradients), gradients(student))
    remote.requires_grad_(False)(student(x)).sum().backward()


def test_assigning_one_of_the_remote_modules_attributes_is_refused(twins):
    _, remote = twins(nn.Linear(4, 4))
    remote.label = "local"
    for name in ("weight", "in_features"):
        with pytest.raises(AttributeError, match="on the node"):
            setattr(remote, name, None)


def test_a_parents_apply_reaches_the_remote_layers(twins):
    def initialize(layer):
        if isinstance(layer, nn.Linear):
            nn.init.constant_(layer.weight, 7)

    local, remote = twins(mlp())
    assert_close(*(nn.Sequential(part).apply(initialize).state_dict() for part in (local, remote)))


def test_ddp_over_several_ranks_is_refused(node, tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist
        from rpcloader import RemoteModule, RpcLoaderError

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        child = os.fork()
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", store, rank=int(not child), world_size=2)
        with RemoteModule(sys.argv[1], torch.nn.Linear(1, 1)) as remote:
            try:
                torch.nn.parallel.DistributedDataParallel(remote)(torch.ones(1))
            except RpcLoaderError as error:
                os.write(1, f"{error}\\n".encode())
        dist.barrier()
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
        dist.destroy_process_group()
    """
    assert output_of(tmp_path, script, node).count("can't average") == 2


def test_zero_grad_survives_a_call_that_never_runs(node):
    with WorkerPool(node, max_message_bytes=1 << 20) as pool:
        remote = RemoteModule(pool, nn.Linear, (4, 4))
        remote(torch.ones(4)).sum().backward()
        assert remote.run(gradients)["bias"] is not None
        remote.zero_grad()
        with pytest.raises(RpcLoaderError, match="max_message_bytes"):
            remote(torch.ones(1 << 20, 4))
        with pytest.raises(TypeError, match="lock"):
            remote.run(print, threading.Lock())
        assert remote.run(gradients)["bias"] is None


def test_zero_grad_is_not_repeated_after_a_call_that_fails(twins):
    def fail(module):
        module.bias.grad = torch.ones(4)
        raise LookupError

    _, remote = twins(nn.Linear(4, 4))
    remote.zero_grad()
    with pytest.raises(LookupError):
        remote.run(fail)
    assert remote.run(gradients)["bias"] is not None


@pytest.mark.parametrize("norm_type", [2.0, float("inf")])
def test_clipping_by_the_joint_norm(twins, norm_type):
    local, remote = twins(mlp())
    first, x = nn.Linear(4, 4), torch.randn(5, 4)
    whole, split = nn.Sequential(copy.deepcopy(first), local), nn.Sequential(first, remote)
    for model in (whole, split):
        model(x).square().sum().backward()
    total = remote.clip_grad_norm_(0.1, norm_type, together_with=split.parameters())
    assert_close(total, nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type))
    assert_close(gradients(first), gradients(whole[0]))
    total = remote.clip_grad_norm_(0.01, norm_type)
    assert_close(total, nn.utils.clip_grad_norm_(local.parameters(), 0.01, norm_type))
    assert_close(remote.run(gradients), gradients(local))


def test_clipping_covers_another_remote_module(twins):
    whole, split = (nn.Sequential(*both) for both in zip(twins(mlp()), twins(mlp()), strict=True))
    x = torch.randn(5, 4)
    for model in (whole, split):
        model(x).square().sum().backward()
    total = split[1].clip_grad_norm_(0.1, together_with=split.parameters())
    assert_close(total, nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
    assert_close([part.run(gradients) for part in split], [gradients(part) for part in whole])


def test_a_penalty_on_all_parameters_is_refused(twins):
    _, remote = twins(nn.Linear(4, 4))
    with pytest.raises(RpcLoaderError, match="would miss the remote weights"):
        sum(weight.square().sum() for weight in remote.parameters()).backward()


def on_matrices(_, weight):
    if weight.dim() > 1:
        nn.init.xavier_uniform_(weight)


WRITES = {
    "zeros": lambda _, weight: nn.init.zeros_(weight),
    "matrices only": on_matrices,
    "by name": lambda name, weight: "weight" in name and nn.init.normal_(weight),
    "a step": lambda _, weight: weight.sub_(1e-4 * weight.grad),
    "a step on data": lambda _, weight: weight.data.add_(weight.grad, alpha=-1e-4),
    "new data": lambda _, weight: setattr(weight, "data", weight.data - 1e-4 * weight.grad),
    "decay": lambda _, weight: weight.data.mul_(0.99),
    "clipping": lambda _, weight: weight.data.clamp_(-1, 1),
}


def test_a_write_to_all_parameters_is_refused(twins):
    _, remote = twins(nn.Linear(4, 4))
    model = nn.Sequential(remote)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for write in WRITES.values():
            # Neither a conversion nor loading a state counts as a write.
            model.half().to(dtype).load_state_dict(model.state_dict())
            with torch.no_grad():
                for name, weight in model.named_parameters():
                    write(name, weight)
            with pytest.raises(RpcLoaderError, match="misses the remote weights"):
                model(torch.ones(4, dtype=dtype))


def test_a_copy_from_one_remote_module_to_another_is_refused(twins):
    (_, source), (_, target) = twins(nn.Linear(4, 4)), twins(nn.Linear(4, 4))
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.data.copy_(theirs.data)
    with pytest.raises(RpcLoaderError, match="misses the remote weights"):
        target.state_dict()


def step_remotely(remote):
    optimizer = remote.optimizer(torch.optim.SGD, lr=0.1)
    remote(torch.ones(4, dtype=remote.stand_in.dtype)).sum().backward()
    optimizer.step()


CHANGES = {
    "a step": step_remotely,
    "a checkpoint": lambda remote: remote.load_state_dict(nn.Linear(4, 4).state_dict()),
    "run": lambda remote: remote.run(nn.Linear.reset_parameters),
    "apply": lambda remote: remote.apply(lambda layer: layer.requires_grad_()),
}


def test_putting_back_an_earlier_copy_of_all_parameters_is_refused(twins):
    """A program does this to evaluate its best weights, or their moving average."""
    _, remote = twins(nn.Linear(4, 4))

    def put_back(copies):
        for weight, earlier in zip(remote.parameters(), copies, strict=True):
            weight.data.copy_(earlier)

    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        remote.to(dtype)
        for change in CHANGES.values():
            copies = [weight.detach().clone() for weight in remote.parameters()]
            remote(torch.ones(4, dtype=dtype))
            put_back(copies)  # The weights are unchanged, so this misses nothing.
            change(remote)
            put_back(copies)
            with pytest.raises(RpcLoaderError, match="misses the remote weights"):
                remote(torch.ones(4, dtype=dtype))


def test_no_conversion_of_the_placeholders_values_counts_as_a_write(twins):
    _, remote = twins(nn.Linear(4, 4))
    seen = set()
    for _ in range(200):
        with torch.inference_mode():
            remote.bfloat16().float()
        seen.add(tuple(remote.stand_in.flatten().tolist()))
        remote.half().float()
        remote.run(repr)
    assert len(seen) == 200


def test_a_write_that_reaches_the_node_too_is_allowed(twins):
    def fill(layer):
        for weight in layer.parameters(recurse=False):
            nn.init.constant_(weight, 7)

    local, remote = twins(mlp())
    assert_close(*(nn.Sequential(part).apply(fill).state_dict() for part in (local, remote)))


def test_a_parent_thaws_a_module_that_was_built_frozen(twins):
    _, remote = twins(nn.Linear(4, 4).requires_grad_(False))
    nn.Sequential(remote).requires_grad_()
    assert remote(torch.ones(4)).requires_grad


def test_freezing_and_thawing(twins):
    def trainable(module):
        return [weight.requires_grad for weight in module.parameters()]

    layer = nn.Linear(4, 4)
    layer.bias.requires_grad_(False)
    _, remote = twins(layer)
    assert remote.run(trainable) == [True, False]
    assert remote.requires_grad_().run(trainable) == [True, True]
    nn.Sequential(remote).requires_grad_(False)
    assert not remote(torch.ones(4)).requires_grad
    remote.run(lambda module: module.bias.requires_grad_())
    remote(torch.ones(4)).sum().backward()
    assert [g is None for g in remote.run(gradients).values()] == [True, False]


def test_a_frozen_module_passes_gradients_on_without_a_warning(twins):
    local, remote = twins(mlp().requires_grad_(False))
    x = torch.randn(5, 4, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            remote.zero_grad()
            x.grad = None
            remote(x).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(local(x).square().sum(), x)[0])


def test_a_parents_change_of_dtype_reaches_the_node(twins):
    _, remote = twins(nn.Linear(4, 4, dtype=torch.bfloat16))
    nn.Sequential(remote).float()
    assert remote(torch.ones(4)).dtype is torch.float32


def test_state_dicts_through_a_parent_report_keys_as_torch_does(twins):
    local, remote = twins(mlp())
    whole = nn.ModuleDict({"body": local, "body2": nn.Linear(1, 1)})
    split = nn.ModuleDict({"body": remote, "body2": nn.Linear(1, 1)})
    state = {key: value + 1 for key, value in whole.state_dict().items()}
    assert tuple(split.load_state_dict(state)) == ([], [])
    assert list(split.state_dict()) == list(state)
    assert_close(split.state_dict(), state)

    state["body.extra"] = state["body.3.extra"] = state.pop("body.0.bias")
    expected = whole.load_state_dict(state, strict=False)
    assert expected.missing_keys and split.load_state_dict(state, strict=False) == expected
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "body\.0\.bias"'):
        split.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"(?s)body\.\* on .*size mismatch for 0\.bias"):
        split.load_state_dict({"body.0.bias": torch.ones(3)}, strict=False)


def test_state_dicts_keep_the_layers_versions(twins):
    local, remote = twins(nn.Sequential(Versioned()))
    whole, split = nn.Sequential(local), nn.Sequential(remote)
    for source, target in ((split, whole), (whole, split), (split, split), (local, remote)):
        target.load_state_dict(source.state_dict())
        assert [value.item() for value in target.state_dict().values()] == [1]
    split.load_state_dict(dict(whole.state_dict()))  # With no versions, it counts as old.
    assert remote.state_dict()["0.scale"] == 100


def test_loading_with_assign_keeps_zero_grad_working(twins):
    local, remote = twins(nn.Linear(4, 4))
    remote.load_state_dict(local.state_dict(), assign=True)
    remote(torch.ones(4)).sum().backward()
    assert remote.run(gradients)["bias"] is not None
    remote.zero_grad()
    assert remote.run(gradients)["bias"] is None


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy, copy.copy])
def test_copying_is_refused(twins, duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(twins(nn.ReLU())[1])


def test_a_local_copy_can_be_fetched(twins):
    local, remote = twins(mlp())
    assert_close(remote.run(lambda module: module).state_dict(), local.state_dict())
    assert repr(remote) == f"RemoteModule(Sequential on {remote.node}, device='cpu')"


def test_an_exception_keeps_its_type_and_leaves_the_module_usable(twins):
    _, remote = twins(Calling(lambda self, key: {"known": 1}[key]))
    with pytest.raises(KeyError) as caught:
        remote("unknown")
    assert f"Raised on {remote.node} in forward of the remote Calling." in caught.value.__notes__
    assert remote("known") == 1


def test_a_result_that_cannot_travel_is_named(twins):
    _, remote = twins(Calling(lambda self: {"guard": threading.Lock()}))
    for call in (remote, lambda: remote.run(lambda module: module())):
        with pytest.raises(TypeError, match="lock") as caught:
            call()
        assert "result['guard']" in "".join(caught.value.__notes__)


def test_code_imported_later_is_sent(twins, tmp_path, monkeypatch):
    _, remote = twins(nn.Linear(4, 7))
    (tmp_path / "latecomer.py").write_text("def width(module):\n    return module.out_features\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert remote.run(importlib.import_module("latecomer").width) == 7
    finally:
        del sys.modules["latecomer"]


def test_threads_may_share_a_module(twins):
    local, remote = twins(nn.Linear(4, 4))
    inputs = list(torch.randn(40, 4))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x: remote(x).square().sum().backward(), inputs))
    local(torch.stack(inputs)).square().sum().backward()
    assert_close(remote.run(gradients), gradients(local))


def test_a_signal_handler_that_calls_in_gets_an_error_not_a_hang(twins, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    _, remote = twins(Calling(lambda self: hold(started, gate)))

    def save(*_):
        gate.touch()
        with pytest.raises(RpcLoaderError, match="signal handler"):
            remote.state_dict()

    def send():
        wait_until(lambda: holders(started))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, save)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(send)
            assert remote() == "a"
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_stats_give_each_calls_time_and_bytes(twins):
    _, remote = twins(nn.Linear(1000, 10))
    remote(torch.randn(100, 1000, requires_grad=True)).square().sum().backward()
    build, forward, backward = remote.stats().recent
    assert (build.kind, forward.kind, backward.kind) == ("build", "forward", "backward")
    assert (forward.sent_bytes // 1000, forward.received_bytes // 1000) == (400, 4)
    assert (backward.sent_bytes // 1000, backward.received_bytes // 1000) == (4, 400)
    assert forward.compute_s > 0 and forward.link_s > 0
    remote(torch.randn(100, 1000))
    total = remote.stats().totals["forward"]
    assert (total.calls, total.sent_bytes // 10_000) == (2, 80)
    assert str(remote.stats()).splitlines()[2].split()[:2] == ["forward", "2"]
