"""Runs NEON kernels on another CPU, from Debian's `qemu-user` and `gcc-aarch64-linux-gnu`."""

import subprocess
import tempfile
from contextlib import contextmanager
from ctypes import memmove, string_at
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from repertory.learner.recording.compiler import jit, program
from repertory.learner.recording.compiler.targets import INSTRUCTION_SETS
from repertory.learner.recording.operations import address

NEON = INSTRUCTION_SETS["neon"]
IMAGE_ADDRESS = 0x1_0000_0000
# Maps a file of calls and storages, and hands it to the product's own runner.
MAIN = f"""
#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <unistd.h>
bool runner(void *calls, void *board);
int main(void) {{
  int file = open("image", O_RDWR);
  int flags = MAP_SHARED | MAP_FIXED, access = PROT_READ | PROT_WRITE;
  return runner(mmap((void *){IMAGE_ADDRESS}, lseek(file, 0, SEEK_END), access, flags, file, 0), 0);
}}
"""


def shell(folder, *command):
    return subprocess.run(
        command, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=60
    ).stdout


class CrossCompiler(jit.Jit):
    """A kernel's address is the number of its object file."""

    def __init__(self, folder, target):
        super().__init__(target)
        self.folder, self.count = folder, 0
        self.write("runner", program.RUNNER)

    def write(self, name, source):
        (self.folder / f"{name}.o").write_bytes(self.compile(source.replace("@kernel", f"@{name}")))

    def load(self, source):
        self.count += 1
        self.write(f"kernel{self.count}", source)
        return self.count


class EmulatedRun:
    """As `NativeRun`, but it copies the storages to an Arm program and back."""

    def __init__(self, kernels, storages, compiler, memory):
        self.folder, self.memory = compiler.folder, memory
        scratch, held = memory
        sizes = {address(t): t.untyped_storage().nbytes() for t in held}
        self.sizes = sizes | {scratch.ctypes.data: len(scratch)}
        self.name = self.folder / f"run{id(self)}"
        objects = {f"kernel{number}.o" for number, *_ in kernels}
        link = "aarch64-linux-gnu-gcc", "-static", "-o", self.name, "main.o", "runner.o"
        shell(self.folder, *link, *objects, "-lm")
        listed = shell(self.folder, "aarch64-linux-gnu-nm", "--defined-only", self.name).decode()
        symbols = {name: int(at, 16) for at, _, name in map(str.split, listed.splitlines())}
        self.size = 8 * (1 + sum(4 + len(arguments) for *_, arguments in kernels))
        self.places = {}
        for start, size in self.sizes.items():
            self.places[start] = self.size + -self.size % 64
            self.size = self.places[start] + size
        words = []
        for number, division, arguments in kernels:
            table = [IMAGE_ADDRESS + self.places[storages[n]] + offset for n, offset in arguments]
            words += [symbols[f"kernel{number}"], *division, len(table), *table]
        self.calls = np.array([*words, 0], np.uint64).tobytes()

    def __del__(self):
        self.name.unlink(missing_ok=True)

    def __call__(self):
        image = bytearray(self.calls.ljust(self.size, b"\0"))
        for start, at in self.places.items():
            image[at : at + self.sizes[start]] = string_at(start, self.sizes[start])
        (self.folder / "image").write_bytes(image)
        shell(self.folder, "qemu-aarch64", self.name)
        image = (self.folder / "image").read_bytes()
        for start, at in self.places.items():
            memmove(start, image[at : at + self.sizes[start]], self.sizes[start])


@contextmanager
def emulated():
    """Gives what stands in for `Jit`."""
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(program, "NativeRun", EmulatedRun),
    ):
        (Path(name) / "main.c").write_text(MAIN)
        shell(name, "aarch64-linux-gnu-gcc", "-c", "main.c")
        yield partial(CrossCompiler, Path(name))
