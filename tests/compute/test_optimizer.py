import copy
import io

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from rpcloader import RemoteModule, RpcLoaderError, WorkerPool
from rpcloader.compute.on_node import hosted_module
from tests.compute.models import mlp


@pytest.fixture(scope="module")
def shared(node):
    """One process for these tests, as torch takes a second to make its first optimizer."""
    with WorkerPool(node) as pool, RemoteModule(pool, mlp) as remote:
        yield remote.double()


@pytest.fixture
def pair(shared):
    torch.manual_seed(0)
    local = mlp().double()
    shared.load_state_dict(local.state_dict())
    shared.zero_grad()
    return local, shared


def loss_of(model):
    x = torch.linspace(-2, 2, 40, dtype=torch.float64).view(10, 4).sin()
    return (model(x) - x.flip(1)).square().mean()


def train(model, optimizers, steps=4, schedulers=()):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss_of(model).backward()
        for stepper in (*optimizers, *schedulers):
            stepper.step()


@pytest.mark.parametrize(
    ("kind", "options", "schedule"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}, lambda o: lr_scheduler.StepLR(o, 2)),
        (torch.optim.AdamW, {}, lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=10)),
        (torch.optim.Adam, {"lr": torch.tensor(0.01)}, lambda o: lr_scheduler.StepLR(o, 2)),
    ],
)
def test_weights_equal_a_local_copys_under_a_scheduler(pair, kind, options, schedule):
    local, remote = pair
    before = nn.Linear(4, 4).double()
    whole, split = nn.Sequential(copy.deepcopy(before), local), nn.Sequential(before, remote)
    here = [kind(whole.parameters(), **copy.deepcopy(options))]
    there = [kind(split.parameters(), **copy.deepcopy(options)), remote.optimizer(kind, **options)]
    for model, optimizers in ((whole, here), (split, there)):
        train(model, optimizers, 6, [schedule(optimizer) for optimizer in optimizers])
    assert_close(split.state_dict(), whole.state_dict())
    assert there[1].param_groups[0]["lr"] == here[0].param_groups[0]["lr"]


def test_groups_are_picked_on_the_node_and_keep_their_own_options(pair):
    def groups(module):
        return [{"params": module[0].parameters(), "lr": 0.5}, {"params": [module[3].bias]}]

    local, remote = pair
    here = torch.optim.SGD(groups(local), lr=0.1)
    there = remote.optimizer(torch.optim.SGD, groups, lr=0.1)
    here.add_param_group({"params": local[3].weight, "momentum": 0.5})
    there.add_param_group({"params": lambda module: module[3].weight, "momentum": 0.5})
    for model, optimizer in ((local, here), (remote, there)):
        optimizer.param_groups[1]["lr"] = 0.02
        train(model, [optimizer])
    assert_close(remote.state_dict(), local.state_dict())
    there.zero_grad()
    assert remote.run(lambda m: (m[0].bias.grad is None, m[1].bias.grad is None)) == (True, False)
    with pytest.raises(TypeError, match="function that picks"):
        remote.optimizer(torch.optim.SGD, remote.parameters())


def test_state_goes_between_a_remote_and_a_local_optimizer(pair):
    local, remote = pair
    here, there = torch.optim.Adam(local.parameters()), remote.optimizer(torch.optim.Adam, lr=0.1)
    train(remote, [there])
    there.param_groups[0]["lr"] = 0.03
    file = io.BytesIO()
    torch.save([remote.state_dict(), there.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    local.load_state_dict(weights)
    here.load_state_dict(state)
    fresh = remote.optimizer(torch.optim.Adam)
    fresh.load_state_dict(here.state_dict())
    assert fresh.param_groups[0]["lr"] == 0.03
    train(local, [here])
    train(remote, [fresh])
    assert_close(remote.state_dict(), local.state_dict())
    assert_close(fresh.state_dict()["state"], here.state_dict()["state"])


def test_a_closure_runs_as_often_as_the_optimizer_asks(pair):
    def step(model, optimizer):
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(loss_of(model))
            losses[-1].backward()
            return losses[-1]

        assert optimizer.step(closure) is losses[0]
        return [loss.detach() for loss in losses]

    local, remote = pair
    options = {"max_iter": 4, "line_search_fn": "strong_wolfe"}
    expected = step(local, torch.optim.LBFGS(local.parameters(), **options))
    assert len(expected) > 2
    assert_close(step(remote, remote.optimizer(torch.optim.LBFGS, **options)), expected)
    assert_close(remote.state_dict(), local.state_dict())


def test_a_closure_that_raises_ends_the_step(pair):
    local, remote = pair
    optimizer = remote.optimizer(torch.optim.SGD, lr=0.1)
    loss_of(remote).backward()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_close(remote.state_dict()["0.weight"], local[0].weight)
    assert optimizer.step(lambda: 7) == 7
    assert not torch.equal(remote.state_dict()["0.weight"], local[0].weight)


def test_an_optimizer_may_change_its_options_and_raise(pair):
    class Halving(torch.optim.SGD):
        def step(self, closure=None):
            if closure:
                raise OverflowError(closure())
            self.param_groups[0]["lr"] /= 2

    optimizer = pair[1].optimizer(Halving, lr=1.0)
    with pytest.raises(OverflowError, match="from the closure"):
        optimizer.step(lambda: "from the closure")
    optimizer.step()
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.25
    with pytest.raises(ValueError, match="Invalid learning rate"):
        pair[1].optimizer(torch.optim.SGD, lr=-1)


def test_a_dropped_optimizer_is_freed_on_the_node(pair):
    def held(_):
        return set(hosted_module.here.steppers)

    before = pair[1].run(held)
    optimizer = pair[1].optimizer(torch.optim.SGD)
    [number] = pair[1].run(held) - before
    del optimizer
    assert number not in pair[1].run(held)


def test_what_would_go_wrong_in_silence_is_refused(pair):
    optimizer = pair[1].optimizer(torch.optim.SGD)
    with pytest.raises(TypeError, match="use state_dict"):
        copy.deepcopy(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(pair[1])).backward()
    with pytest.raises((AssertionError, RuntimeError), match="No inf checks"):
        scaler.step(optimizer)


def test_a_local_optimizer_alone_is_refused_unless_the_module_is_frozen(pool):
    model = nn.Sequential(nn.Linear(4, 4), RemoteModule(pool, mlp)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RpcLoaderError, match="not being trained: a local optimizer can't"):
        train(model, [optimizer], steps=1)
    with pytest.raises(RpcLoaderError, match="zeroed before any step"):
        train(model, [optimizer], steps=1)
    model[1].requires_grad_(False)
    train(model, [optimizer])


def test_a_local_step_hides_no_earlier_write(pair):
    optimizer = torch.optim.SGD(pair[1].parameters())
    nn.init.zeros_(pair[1].stand_in)
    with pytest.raises(RpcLoaderError, match="misses the remote weights"):
        optimizer.step()


def test_a_local_optimizers_state_for_a_placeholder_of_one_element_still_loads(pair):
    earlier = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    earlier.grad, saved = torch.ones_like(earlier), torch.optim.Adam([earlier])
    saved.step()
    local, remote = pair
    optimizers = [torch.optim.Adam(remote.parameters()), remote.optimizer(torch.optim.Adam)]
    optimizers[0].load_state_dict(saved.state_dict())
    train(remote, optimizers)
    train(local, [torch.optim.Adam(local.parameters())])
    assert_close(remote.state_dict(), local.state_dict())


def test_a_step_whose_gradients_a_local_optimizer_zeroed_is_refused(pair):
    def step_and_zero(*optimizers):
        for _ in range(2):
            loss_of(pair[1]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    here, there = torch.optim.SGD(pair[1].parameters()), pair[1].optimizer(torch.optim.SGD)
    step_and_zero(there, here)
    for mistaken in ([here, there], [here]):
        with pytest.raises(RpcLoaderError, match="zeroed before any step"):
            step_and_zero(*mistaken)
