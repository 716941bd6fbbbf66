import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rpcloader import RemoteModule, RpcLoaderError
from rpcloader.compute.on_node import hosted_module
from rpcloader.compute.on_trainer import stats
from tests.compute.models import Box, Calling, Nested, Pair, gradients, mlp, pid


def graphs_held(remote):
    return remote.run(lambda _: len(hosted_module.here.graphs))


def assert_alike(pair, use, rows=5):
    """`use(module, x)` gives the same result and leaves the same gradients with both."""
    local, remote = pair
    x = torch.randn(rows, 4)
    here, there = x.clone().requires_grad_(), x.clone().requires_grad_()
    assert_close(use(remote, there), use(local, here))
    assert_close(there.grad, here.grad)
    assert_close(remote.run(gradients), gradients(local))
    assert graphs_held(remote) == 0


def plain(module, x):
    output = module(x)
    output.square().mean().backward()
    return output.detach()


def without_input_gradient(module, x):
    module(x.detach()).square().sum().backward()


def several_forwards(module, x):
    first, second, third = module(x), module(module(x * 2)), module(x + 1)
    third.square().sum().backward()
    (first * second).sum().backward()


def retained(module, x):
    loss = module(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def for_the_input_alone(module, x):
    loss = module(x).square().sum()
    loss.backward(inputs=[x], retain_graph=True)
    return torch.autograd.grad(loss, x)


def for_the_input_then_all(module, x):
    loss = module(x).square().sum()
    gradient = torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward(retain_graph=True)
    return gradient, torch.autograd.grad(loss, x)


def for_the_parameters_alone(module, x):
    module(x).square().sum().backward(inputs=list(module.parameters()))


def output_changed_in_place(module, x):
    module(x).relu_().sum().backward()


def checkpointed(module, x):
    checkpoint(lambda x: module(x.sin()).square(), x, use_reentrant=False).sum().backward()


def compiled(module, x):
    torch.compile(lambda x: module(x.sin()).square().sum().backward(), backend="eager")(x)


def autocast(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        output = module(x)
    assert output.dtype is torch.bfloat16
    output.float().square().sum().backward()
    return output.detach()


@pytest.mark.parametrize(
    "use",
    [
        plain,
        without_input_gradient,
        several_forwards,
        retained,
        for_the_input_alone,
        for_the_input_then_all,
        for_the_parameters_alone,
        output_changed_in_place,
        checkpointed,
        pytest.param(compiled, marks=pytest.mark.filterwarnings("ignore:The .grad attribute")),
        autocast,
    ],
)
def test_outputs_and_gradients_equal_a_local_copys(twins, use):
    assert_alike(twins(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))), use)


def test_tensors_too_large_for_a_control_message(twins):
    assert_alike(twins(nn.Linear(4, 4)), plain, rows=100_000)


def test_a_module_may_change_its_input_in_place(twins):
    pair = twins(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)))
    assert_alike(pair, lambda module, x: plain(module, x * 2))


def test_a_module_may_return_its_input_and_its_weight(twins):
    def use(module, x):
        same, weight, again, identical = module(x, x)
        assert identical and again is same
        (same.square().sum() + weight.square().sum()).backward()

    assert_alike(twins(Calling(lambda self, a, b: (a, self.linear.weight, b, a is b))), use)


def test_nested_inputs_and_outputs_with_leaves_of_all_kinds(twins):
    def use(module, x):
        ignored, factor = torch.ones(2, requires_grad=True), torch.ones(4, requires_grad=True)
        batch = {"pair": Pair(x, "text"), "ids": [torch.arange(5)]}
        output = module(batch, ignored, scale=3, box=Box(factor))
        assert type(output["pair"]) is Pair and output["pair"].right == ["text", None]
        assert not output["constant"].requires_grad and output["unused"].requires_grad
        (output["pair"].left.sum() + output["box"].content.sum()).backward()
        assert ignored.grad is None
        return output["best"], output["constant"], factor.grad

    local, remote = twins(Nested())
    assert_alike((local, remote), use)
    assert remote.run(gradients)["spare.weight"] is None


def test_backward_crosses_two_remote_modules_and_the_layers_around_them(twins):
    pairs = [twins(mlp()), twins(mlp())]
    first, x = nn.Linear(4, 4), torch.randn(5, 4)
    seen = []
    for one, two in zip(*pairs, strict=True):
        first.zero_grad()
        nn.Sequential(first, one, nn.Tanh(), two)(x).square().sum().backward()
        seen.append(first.weight.grad)
    assert_close(*seen)
    for local, remote in pairs:
        assert_close(remote.run(gradients), gradients(local))


@pytest.mark.parametrize(
    ("mode", "inference"), [(torch.no_grad, False), (torch.inference_mode, True)]
)
def test_no_graph_is_kept_with_gradients_off(twins, mode, inference):
    def forward(self, x):
        return self.linear(x), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    _, remote = twins(Calling(forward))
    remote.zero_grad()
    with mode():
        output, *modes = remote(torch.ones(4, requires_grad=True))
    assert modes == [False, inference] and not output.requires_grad
    assert graphs_held(remote) == 0
    remote.zero_grad(set_to_none=False)
    assert remote(torch.ones(4))[0].requires_grad


def test_a_second_backward_needs_retain_graph(twins):
    output = twins(mlp())[1](torch.randn(5, 4))
    output.backward(torch.ones(5, 4))
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        output.backward(torch.ones(5, 4))


def test_double_backward_is_refused(twins):
    x = torch.randn(5, 4, requires_grad=True)
    with pytest.raises(RpcLoaderError, match="create_graph=True"):
        torch.autograd.grad(twins(mlp())[1](x).sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # From make_dual.
def test_forward_mode_is_refused(twins):
    _, remote = twins(nn.Tanh())
    with forward_ad.dual_level(), pytest.raises(RpcLoaderError, match="forward-mode"):
        remote(forward_ad.make_dual(torch.ones(4), torch.ones(4)))


def test_a_checkpoint_recomputes_with_the_same_dropout(twins):
    _, remote = twins(nn.Dropout())
    for reentrant in (False, True):
        x = torch.ones(200, requires_grad=True)
        output = checkpoint(lambda x: remote(x).square(), x, use_reentrant=reentrant)
        output.sum().backward()
        assert_close(x.grad, 2 * output.detach())


def test_a_gradient_that_cannot_reach_an_earlier_input_is_refused(twins):
    def remember(self, x):
        self.state = self.linear(x + getattr(self, "state", 0))
        return self.state

    _, remote = twins(Calling(remember))
    remote(torch.ones(4, requires_grad=True))
    with pytest.raises(RpcLoaderError, match="kept from another call"):
        remote(torch.ones(4)).sum().backward()
    remote.run(lambda module: delattr(module, "state"))
    remote(torch.ones(4, requires_grad=True))
    with pytest.raises(RpcLoaderError, match="kept from another call"):
        remote.run(lambda module: module.state.sum().backward())


def test_threads_may_differentiate_one_graph(twins):
    x, both_inside = torch.zeros(4, requires_grad=True), threading.Barrier(2)
    output = twins(nn.Tanh())[1](x)

    def meet(*_):
        both_inside.wait(30)

    def gradient(scale):
        return torch.autograd.grad(output, x, torch.full((4,), scale), retain_graph=True)[0]

    output.grad_fn.register_hook(meet)
    with ThreadPoolExecutor(2) as threads:
        assert [g.tolist() for g in threads.map(gradient, [1.0, 2.0])] == [[1] * 4, [2] * 4]


def test_run_obeys_the_modes_and_its_results_are_cut_from_the_graph(twins):
    def modes(_):
        inference = torch.is_inference_mode_enabled()
        return torch.is_grad_enabled(), inference, torch.is_autocast_enabled("cpu")

    _, remote = twins(nn.Linear(4, 4))
    output, weight = remote.run(lambda m, x: (Box(m(x)), m.weight), torch.ones(4))
    assert not output.content.requires_grad
    assert type(weight) is nn.Parameter and weight.requires_grad
    assert remote.run(modes) == (True, False, False)
    with torch.no_grad(), torch.autocast("cpu"):
        assert remote.run(modes) == (False, False, True)
    with torch.inference_mode():
        assert remote.run(modes) == (False, True, False)


def test_a_packed_sequences_batch_sizes_stay_on_the_cpu(pool):
    forward = Calling(lambda self, packed: (packed.data.is_meta, packed.batch_sizes.tolist()))
    remote = RemoteModule(pool, forward, device="meta")
    assert remote(pack_sequence([torch.ones(2, 4), torch.ones(1, 4)])) == (True, [2, 1])


def test_weights_changed_before_the_backward_are_noticed(twins):
    _, remote = twins(nn.Linear(4, 4))
    output = remote(torch.randn(5, 4, requires_grad=True))
    remote.load_state_dict(remote.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_dropped_graph_is_freed_without_a_round_trip_or_the_collector(twins):
    _, remote = twins(mlp())
    gc.disable()
    try:
        kept, dropped = remote(torch.randn(5, 4)), remote(torch.randn(5, 4))
        dropped.sum().backward(retain_graph=True)
        assert graphs_held(remote) == 2
        del dropped
        assert graphs_held(remote) == 1
    finally:
        gc.enable()
    kept.sum().backward()
    assert set(remote.stats().totals) == {"build", "forward", "backward", "run"}
    assert graphs_held(remote) == 0


def test_memory_on_the_node_is_flat_over_1000_steps(pool):
    def wide():
        return nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 1))

    remote = RemoteModule(pool, wide)
    optimizer = remote.optimizer(torch.optim.SGD, lr=1e-4, momentum=0.9)
    process, x, sizes = psutil.Process(remote.run(pid)), torch.randn(16, 4), []
    for step in range(1050):
        if step % 4 == 0:
            remote(x)
        optimizer.zero_grad()
        remote(x).square().mean().backward()
        optimizer.step()
        if step in (49, 1049):
            sizes.append(process.memory_info().rss)
    # Each graph holds 256 kB, so the dropped ones alone would add 64 MB.
    assert sizes[1] - sizes[0] < 8 << 20
    assert len(remote.stats().recent) == stats.MAX_RECENT_CALLS
    assert remote.stats().totals["step"].calls == 1050
