"""The emulated card keeps CUDA's rules. Where there is a real card, it is held to the same."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch

from tests.card import emulated_card

WAITS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "download": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(3)),
    "literal": lambda x: torch.tensor([1.0], device=x.device),
}


@contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_tensors_keep_their_device_and_do_not_mix():
    layer, x = deepcopy(torch.nn.BatchNorm1d(3).to("cuda")), torch.rand(4, 3, device="cuda")
    layer(x)[:, 1].sum().backward()
    on_card = layer.weight.grad, layer.running_mean, x.double(), x.new_ones(2), torch.ones(2).to(x)
    assert all(each.is_cuda and each.device.type == "cuda" for each in on_card)
    assert x.cpu().is_cpu and (x * torch.tensor(2.0)).cpu().equal(2 * x.cpu())
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.arange(3)
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())


@pytest.mark.cuda
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("inference", [False, True])
def test_a_wait_is_an_error_when_asked(wait, inference):
    x = torch.ones(3, device="cuda")
    with no_waits(), torch.inference_mode(inference):
        x.add_(torch.ones(3).pin_memory().to("cuda", non_blocking=True))
        with pytest.raises(RuntimeError, match="synchronizing"):
            WAITS[wait](x)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted_once(wait):
    with emulated_card() as card:
        WAITS[wait](torch.ones(3, device="cuda"))
    assert len(card.waits) == 1
    assert not torch.cuda.is_available() and "device" not in vars(torch.Tensor)


@pytest.mark.cuda
def test_a_graph_takes_effect_when_replayed_and_freezes_the_hosts_values():
    total, step, graph = torch.zeros(2, device="cuda"), torch.tensor(1.0), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        doubled, noise = total.add_(step) * 2, torch.rand(2, device="cuda")
        graph.capture_end()
    assert total.tolist() == [0, 0]
    step += 10
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert doubled.tolist() == [4, 4] and noise.tolist() != first
