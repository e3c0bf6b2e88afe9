from itertools import product

import pytest
import torch

from repertory.learner.optimizers import FusedAdam, make_optimizer
from tests.learner.support import settings_for

OPTIONS = {}, {"eps": 0.1, "betas": [0.5, 0.9], "weight_decay": 0.3}, {"amsgrad": True}


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [
        *product([torch.optim.Adam, torch.optim.AdamW], OPTIONS),
        (torch.optim.Adam, {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    ],
)
def test_adam_equals_torchs_class_to_the_bit_with_the_same_state(kind, kwargs):
    ours, theirs = torch.ones(9), torch.ones(9)
    ours.grad = theirs.grad = torch.zeros(9)
    settings = settings_for("td3", optimizer=kind.__name__, optimizer_kwargs=kwargs)
    optimizer, reference = (
        make_optimizer(ours, 0.1, settings),
        kind([theirs], 0.1, fused=True, **kwargs),
    )
    for step in range(3):
        ours.grad.copy_((torch.arange(9) + step).sin())
        optimizer.step()
        reference.step()
    assert isinstance(optimizer, FusedAdam) == ("amsgrad" not in kwargs)
    torch.testing.assert_close(
        (ours, optimizer.state), (theirs, reference.state[theirs]), rtol=0, atol=0
    )


@pytest.mark.cuda
@pytest.mark.parametrize(("size", "chunks"), [(1, 1), (40_000, 20), (144_386, 36), (10**7, 36)])
def test_off_the_cpu_adam_spreads_a_network_over_the_blocks_of_one_launch(
    size, chunks, monkeypatch
):
    flat, calls = torch.zeros(size, device="cuda"), []
    flat.grad = torch.zeros_like(flat)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *lists, **_: calls.append(lists))
    make_optimizer(flat, 0.1, settings_for("td3")).step()
    ((weights, *_, steps),) = calls
    assert (len(weights), len(steps), sum(map(len, weights))) == (chunks, chunks, size)
