import sys

import pytest
import torch

import repertory
from repertory import machine
from repertory.roles import devices
from repertory.roles.sources import free_bytes
from tests.card import emulated_card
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
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch, "ones", failing)


def test_auto_learns_on_the_cpu_when_the_card_is_too_old(old_card, tmp_path, caplog):
    assert train_inline(tmp_path).updates > 0
    assert "Learning on the CPU" in caplog.text
    assert "no kernel image" in caplog.text


def test_device_cuda_is_refused_when_the_card_is_too_old(old_card, tmp_path):
    with pytest.raises(repertory.InputError, match=r"--device cuda .* no kernel image"):
        train_inline(tmp_path, learner={"device": "cuda"})


@pytest.fixture
def card_files(monkeypatch, tmp_path):
    """What NVIDIA's kernel module shows, whether or not torch can use the card."""
    (folder := tmp_path / "gpus" / "0000:01:00.0").mkdir(parents=True)
    (folder / "information").write_text("Model: \t\t Tesla T4\nIRQ: 5\n")
    monkeypatch.setattr("repertory.learner.probe._CARDS", folder.parent)
    monkeypatch.setattr(machine, "_CARD_FILES", [folder])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_a_driver_too_old_is_named_and_the_plan_agrees(card_files, monkeypatch, caplog, capsys):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # It asks NVML, which answers.
    assert not devices.has_usable_gpu(required=False)
    assert "Tesla T4: The NVIDIA driver on your system is too old" in caplog.text
    devices.main(1)
    probe_says(monkeypatch, capsys.readouterr().out)
    assert not machine.this_machine().has_gpu


def probe_says(monkeypatch, output):
    monkeypatch.setattr(machine, "_PROBE", (sys.executable, "-c", f"print({output!r})"))


def test_the_probe_gives_each_usable_cards_free_memory(card_files, monkeypatch, capsys):
    with emulated_card(total_bytes=5000):
        devices.main(8)
    probe_says(monkeypatch, capsys.readouterr().out)
    assert machine.this_machine().has_gpu and machine.usable_cards() == {"0": 5000}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab,1")
    probe_says(monkeypatch, "A library's greeting\n7 8 0")
    assert machine.usable_cards() == {"3": 7, "GPU-ab": 8}


@pytest.mark.slow
def test_the_probes_own_process_finds_what_torch_finds(card_files, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    assert not machine.this_machine().has_gpu and not caplog.text


def test_only_a_machine_with_a_card_is_probed(card_files, monkeypatch, caplog):
    monkeypatch.setattr(machine, "_PROBE", (sys.executable, "-c", "raise SystemExit(1)"))
    with monkeypatch.context() as patch:
        patch.setattr(machine, "_CARD_FILES", [])
        assert not (machine.this_machine().has_gpu or devices.has_usable_gpu(required=False))
    assert not caplog.text
    assert not machine.this_machine().has_gpu and "its probe failed" in caplog.text


def test_a_learner_keeps_to_its_share_of_a_card(monkeypatch):
    with emulated_card(total_bytes=8000):
        assert free_bytes(torch.device("cuda"), 0.5) == 4000
        monkeypatch.setenv(machine.CARD_SHARE_VARIABLE, "1000")
        assert free_bytes(torch.device("cuda"), 0.5) == 1000
