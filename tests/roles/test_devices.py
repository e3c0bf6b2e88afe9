import pytest
import torch

import repertory
from tests.system.support import train_inline


@pytest.fixture
def old_card(monkeypatch):
    """As torch behaves with a card that its build has no kernels for."""
    ones = torch.ones

    def failing(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with more")
        return ones(*args, **kwargs)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", failing)


def test_auto_learns_on_the_cpu_when_the_card_is_too_old(old_card, tmp_path, caplog):
    assert train_inline(tmp_path).updates > 0
    assert "Learning on the CPU" in caplog.text
    assert "no kernel image" in caplog.text


def test_device_cuda_is_refused_when_the_card_is_too_old(old_card, tmp_path):
    with pytest.raises(repertory.InputError, match=r"--device cuda .* no kernel image"):
        train_inline(tmp_path, learner={"device": "cuda"})
