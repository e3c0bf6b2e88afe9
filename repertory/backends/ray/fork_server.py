"""A process that imports torch, Ray and the roles once, and then forks every worker.

The imports take seconds. Here they overlap the start of the driver and of Ray, workers share
their memory, and a worker that is replaced is back at once. Users' modules are never among them.
"""

import gc
import marshal
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

from repertory.backends.ray import fork_client

# torch is first because its import looks through every module that is loaded already.
WORKER_MODULES = (
    "torch",
    "ray",
    "repertory.backends.ray.worker",
    "repertory.roles.*",
    "repertory.learner.algorithms.*",
)
# Threads do not survive a fork, so no library may start a pool.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"


class ForkServer:
    """Starts the server, on Linux. Whatever goes wrong with it, its clients start as usual."""

    def __init__(
        self, environment: Mapping[str, str], modules: Sequence[str] = WORKER_MODULES
    ) -> None:
        # An abstract socket leaves no file behind. Both ends check that the other is this user.
        address = f"repertory-{os.urandom(16).hex()}"
        # Goes between `python` and a script.
        self.client_arguments = ["-S", "-P", fork_client.__file__, address]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")
            listener.listen(socket.SOMAXCONN)  # Clients queue here while the server imports.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(listener.fileno()), ",".join(modules), *sys.path],
                env={**os.environ, **environment, **_ONE_THREAD},
                stdin=subprocess.DEVNULL,
                # A worker that starts as usual meets any error again, and reports it.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,  # Away from the terminal's signals.
            )

    def close(self) -> None:
        self.process.kill()
        self.process.wait(10)


def serve() -> None:
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        _prepare(sys.argv[2].split(","))
        connection = _fork_for_each_client(listener)
    _become_client(connection)


def _prepare(modules: list[str]) -> None:
    gc.disable()
    for name in modules:
        _preload(name)
    if "ray" in sys.modules:
        from repertory.backends.ray.compat import without_serializer_addons

        without_serializer_addons().__enter__()  # For good, in every fork.
    gc.freeze()  # Or each fork's collector would write to, and so copy, every page.
    gc.enable()
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        sys.exit("an import has started a thread, so a fork could deadlock")


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Returns only in the forks."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then collects the forks.
    while True:
        connection, _ = listener.accept()
        if fork_client.is_own_user(connection) and os.fork() == 0:
            return connection
        connection.close()


def _preload(name: str) -> None:
    module = import_module(package := name.removesuffix(".*"))
    for child in pkgutil.iter_modules(module.__path__) if package != name else ():
        import_module(f"{package}.{child.name}")


def _become_client(connection: socket.socket) -> None:
    """Runs the client's script, with its arguments, environment, directory and streams."""
    connection.sendall(fork_client.interpreter())
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as request:
        sys.argv, environment, directory = marshal.loads(request.read())
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    os.setpgid(0, 0)  # Ray kills a worker's whole group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _reseed()
    connection.detach()  # It stays open until this process ends, for the client to wait on.
    runpy.run_path(sys.argv[0], run_name="__main__")


def _reseed() -> None:
    """Or all forks would draw the same numbers. Python's `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
