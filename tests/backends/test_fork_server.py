import json
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from repertory.backends.ray.fork_server import ForkServer
from tests.system.support import require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")

SCRIPT = """
import json, os, random, sys
preloaded = "numpy" in sys.modules
import numpy as np
draws = [random.random(), np.random.random()]
if torch := sys.modules.get("torch"):
    draws.append(torch.rand(1, dtype=torch.float64).item())
print(json.dumps({
    "preloaded": preloaded, "draws": draws, "leads_a_group": os.getpgrp() == os.getpid(),
    "given": [__name__, sys.argv[1:], os.environ.get("GIVEN"), os.getcwd(), input()],
}))
print("on stderr", file=sys.stderr)
"""


def run(server, folder, **variables):
    """Checks that the script gets all that an ordinary process would."""
    (script := folder / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, *server.client_arguments, script, "a b", "--c"],
        input="typed\n",
        cwd=folder,
        env=os.environ | {"GIVEN": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.stderr == "on stderr\n"
    found = json.loads(result.stdout)
    assert found["given"] == ["__main__", ["a b", "--c"], "1", str(folder), "typed"]
    return found


@pytest.fixture
def server():
    with closing(ForkServer({}, ["numpy.random"])) as server:
        yield server


@pytest.mark.slow
def test_forks_share_the_imports_but_no_random_numbers(tmp_path):
    with closing(ForkServer({}, ["torch", "numpy.random"])) as server:
        first, second = run(server, tmp_path), run(server, tmp_path)
    assert first["preloaded"] and first["leads_a_group"]
    assert len({*first["draws"], *second["draws"]}) == 6


def test_a_script_starts_as_usual_once_the_server_is_dead(server, tmp_path):
    assert run(server, tmp_path)["preloaded"]
    server.close()
    assert not run(server, tmp_path)["preloaded"]


def test_a_script_with_another_import_path_starts_as_usual(server, tmp_path):
    assert not run(server, tmp_path, PYTHONPATH=str(tmp_path))["preloaded"]
    assert run(server, tmp_path)["preloaded"]


@pytest.mark.parametrize(
    "code",
    ["1 / 0", "import threading; threading.Thread(target=threading.Event().wait).start()"],
    ids=["raises", "starts a thread"],
)
def test_a_script_starts_as_usual_after_an_import_that_is_unfit(code, tmp_path, monkeypatch):
    (tmp_path / "unfit.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(ForkServer({}, ["numpy", "unfit"])) as server:
        assert not run(server, tmp_path)["preloaded"]


def test_the_server_hangs_up_on_another_user(server):
    require(root=True)

    def greeting(user):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            os.seteuid(user)
            try:
                connection.connect(f"\0{server.client_arguments[-1]}")
            finally:
                os.seteuid(0)
            return connection.recv(4096)

    assert not greeting(65534)
    assert greeting(0)
