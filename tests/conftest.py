"""Imports nothing beyond torch, so that the learner's tests run where little else is installed."""

import gc
import os
import socket
import subprocess
from contextlib import nullcontext

import pytest
import torch

from repertory.protos.support.errors import forget_warnings
from tests.card import emulated_card

HAS_GPU, _is_available = torch.cuda.is_available(), torch.cuda.is_available
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")


def pytest_configure(config):
    torch.set_num_threads(1)
    # By default the collector walks through all that the libraries have made, again and again.
    gc.set_threshold(50_000)
    # At Ray's default of 15, the tests beside a cluster leave its workers no time to start.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


def pytest_collection_finish(session):
    gc.freeze()


def pytest_runtest_setup(item):
    _show_gpu(HAS_GPU and bool(item.get_closest_marker("cuda")))
    forget_warnings()
    starts_ray = bool(item.get_closest_marker("ray"))
    os.environ["TEST_IS_MARKED_RAY"] = "1" * starts_ray
    if starts_ray and not _is_sealed():
        pytest.fail("this test starts Ray: run it under scripts/sealed", pytrace=False)
    if item.get_closest_marker("sealed") and not _is_sealed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs scripts/sealed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that is marked `cuda` gets the real card, or else the emulated one."""
    is_emulated = item.get_closest_marker("cuda") and not HAS_GPU
    with emulated_card() if is_emulated else nullcontext():
        return (yield)


def _show_gpu(shown):
    """Other tests expect `auto` to mean the CPU, here and in the processes that they start."""
    torch.cuda.is_available = _is_available if shown else lambda: False
    visible = _VISIBLE if shown else ""
    if visible is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _is_sealed():
    # Kernels put their unconfigured tunnel devices in every namespace.
    tunnels = ("tunl", "sit", "gre", "erspan", "ip6", "ip_vti")
    return all(name == "lo" or name.startswith(tunnels) for _, name in socket.if_nameindex())


@pytest.fixture(scope="session")
def tls_files(tmp_path_factory):
    """A certificate and its key, made with the command that the docs give."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=repertory "
        "-addext subjectAltName=DNS:repertory -out certificate.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, timeout=60)
    return str(folder / "certificate.pem"), str(folder / "key.pem")
