"""RemoteModule and submit, with a GPU on the node, the trainer, or both."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rpcloader import RemoteModule, RpcLoaderError, WorkerPool
from tests.compute.models import gradients, mlp

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*no current CUDA context")]

on_either_device = pytest.mark.parametrize("home", ["cpu", "cuda"])


def test_a_call_takes_and_gives_tensors_on_the_cpu(pool):
    def double(x):
        return x.is_cuda, 2 * x.cuda()

    was_on_gpu, doubled = pool.submit(double, torch.ones(3, device="cuda")).result()
    assert not was_on_gpu
    assert_close(doubled, torch.full((3,), 2.0))


@on_either_device
def test_outputs_and_gradients_equal_a_local_copys(pool, home):
    local = mlp().double().to(home)
    remote = RemoteModule(pool, local, device="cuda")
    assert remote.run(lambda module: module[0].weight.is_cuda)
    x, results = torch.randn(5, 4, dtype=torch.float64, device=home), []
    for module in (remote, local):
        output = module(given := x.clone().requires_grad_())
        output.square().mean().backward()
        results.append((output, given.grad))
    assert_close(*results)
    assert_close(remote.run(gradients), gradients(local.cpu()))


@on_either_device
def test_a_checkpoint_repeats_dropout_and_a_new_call_does_not(pool, home):
    dropout = RemoteModule(pool, nn.Dropout, device="cuda")
    x = torch.ones(200, device=home, requires_grad=True)
    output = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=False)
    output.sum().backward()
    assert_close(x.grad, 2 * output.detach())
    assert not torch.equal(dropout(x), dropout(x))


@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_training_with_clipping_and_a_restart_ends_with_a_local_copys_weights(pool, home, device):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4)))
    whole.to(home, torch.float64)
    remote = RemoteModule(pool, whole[1], device=device)
    split = nn.Sequential(copy.deepcopy(whole[0]), remote)
    here = torch.optim.AdamW(whole.parameters())
    there = [torch.optim.AdamW(split.parameters()), remote.optimizer(torch.optim.AdamW, fused=True)]
    for x in torch.randn(4, 5, 4, dtype=torch.float64, device=home):
        for model in (whole, split):
            model.zero_grad()
            model(x).square().sum().backward()
        norm = remote.clip_grad_norm_(0.1, together_with=split.parameters())
        assert_close(norm, nn.utils.clip_grad_norm_(whole.parameters(), 0.1).cpu())
        for optimizer in (here, *there):
            optimizer.step()
        state, there[1] = there[1].state_dict(), remote.optimizer(torch.optim.AdamW, fused=True)
        there[1].load_state_dict(state)
    assert_close(split.state_dict(), whole.state_dict(), check_device=False)


@on_either_device
def test_an_optimizer_with_a_closure(pool, home):
    local, x = nn.Linear(4, 4).to(home, torch.float64), torch.eye(4, device=home).double()
    remote = RemoteModule(pool, local, device="cuda")
    optimizers = torch.optim.LBFGS(local.parameters()), remote.optimizer(torch.optim.LBFGS)
    for module, optimizer in zip((local, remote), optimizers, strict=True):

        def closure(module=module):
            module.zero_grad()
            (loss := (module(x) - x).square().sum()).backward()
            return loss

        optimizer.step(closure)
    assert_close(remote.state_dict(), local.state_dict(), check_device=False)


@on_either_device
def test_autocast_applies_on_the_nodes_gpu(pool, home):
    remote = RemoteModule(pool, nn.Linear, (4, 4), device="cuda")
    x = torch.ones(2, 4, device=home, requires_grad=True)
    with torch.autocast(home, torch.bfloat16):
        output = remote(x)
    output.sum().backward()
    assert (output.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


@on_either_device
def test_a_recurrent_layer_takes_a_packed_sequence(pool, home):
    local = nn.LSTM(2, 3).to(home, torch.float64)
    remote = RemoteModule(pool, local, device="cuda")
    rows = [torch.randn(length, 2, dtype=torch.float64, device=home) for length in (1, 3)]
    outputs = [module(pack_sequence(rows, enforce_sorted=False))[0] for module in (remote, local)]
    assert_close(outputs[0].data, outputs[1].data)
    assert outputs[0].batch_sizes.is_cpu
    for output in outputs:
        output.data.sum().backward()
    assert_close(remote.run(gradients), gradients(local.cpu()))


def test_running_out_of_gpu_memory_leaves_the_module_usable(pool):
    remote = RemoteModule(pool, nn.ReLU, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        remote.run(lambda _: torch.empty(1 << 42, device="cuda").shape)
    assert_close(remote(torch.ones(2)), torch.ones(2))


def test_a_resnet_trains_in_bfloat16_as_a_local_copy_does(heavy_node, monkeypatch):
    from torchvision.models import resnet18  # Slow to import, and needed nowhere else.

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    local = resnet18(num_classes=10).cuda()
    with RemoteModule(heavy_node, local, device="cuda") as remote:
        remote.run(lambda _: setattr(torch.backends.cudnn, "deterministic", True))
        optimizers = torch.optim.SGD(local.parameters()), remote.optimizer(torch.optim.SGD)
        for x in torch.randn(3, 16, 3, 64, 64, device="cuda"):
            for module, optimizer in zip((local, remote), optimizers, strict=True):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = module(x).float().square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        assert_close(remote.state_dict(), local.state_dict(), check_device=False, rtol=0, atol=0)


def test_a_setup_that_has_used_cuda_is_named_as_the_cause(node):
    with (
        WorkerPool(node, setup=torch.cuda.init) as pool,
        pytest.raises(RpcLoaderError, match="`setup` has used CUDA"),
    ):
        RemoteModule(pool, nn.ReLU, device="cuda")


def test_a_module_is_built_where_gradients_are_off(node):
    with WorkerPool(node, setup=lambda: torch.set_grad_enabled(False)) as pool:
        assert_close(RemoteModule(pool, nn.ReLU, device="cuda")(torch.ones(2)), torch.ones(2))
