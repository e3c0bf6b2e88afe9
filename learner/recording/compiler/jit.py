"""Turns LLVM IR into code in this process, and keeps the object files for the next one."""

import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from repertory.learner.recording.compiler.targets import Target

# A run makes about a hundred, of a few kilobytes each.
MAX_CACHED_KERNELS = 20_000
_DIGEST_BYTES = 32


class Jit:
    """One for each target, from `jit_for`. Code stays loaded for the life of the process."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self._target = target
        self.machine = self._make_machine()
        self._engine: llvm.ExecutionEngine | None = None
        self._addresses: dict[str, int] = {}
        self._cache = ObjectCache()
        self._lock = threading.Lock()

    def load(self, source: str) -> int:
        """The address of the function `@kernel` in this IR."""
        recipe = f"{llvmlite.__version__} {self._target} {source}"
        name = "k" + hashlib.sha256(recipe.encode()).hexdigest()[:32]
        with self._lock:
            if name not in self._addresses:
                if (code := self._cache.read(name)) is None:
                    code = self.compile(source.replace("@kernel", f"@{name}"))
                    self._cache.write(name, code)
                self._addresses[name] = self._link(name, code)
            return self._addresses[name]

    def compile(self, source: str) -> bytes:
        """Into an object file."""
        return self.machine.emit_object(self.parse(source))

    def parse(self, source: str) -> llvm.ModuleRef:
        """The IR is already vectorised, so its only pass puts variables in registers."""
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = self._target.triple, str(self.machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(self.machine, llvm.PipelineTuningOptions(0)))
        return module

    def _link(self, name: str, code: bytes) -> int:
        if self._engine is None:
            llvm.check_jit_execution()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._make_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return self._engine.get_function_address(name)

    def _make_machine(self) -> llvm.TargetMachine:
        *_, triple, cpu, features = self._target
        return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


@cache
def jit_for(target: Target) -> Jit:
    return Jit(target)


class ObjectCache:
    """Object files by name. It only saves time, so a folder that cannot be used is passed over."""

    def __init__(self, folder: Path | None = None) -> None:
        self._given = folder
        self._is_trimmed = False

    @property
    def _folder(self) -> Path:
        try:
            return self._given or user_cache_path("repertory") / "kernels"
        except RuntimeError as error:  # The user has no home.
            raise FileNotFoundError from error

    def read(self, name: str) -> bytes | None:
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        # Damaged code would crash the process.
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return code if hashlib.sha256(code).digest() == digest else None

    def write(self, name: str, code: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._trim()
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(hashlib.sha256(code).digest() + code)
            Path(file.name).replace(self._folder / name)

    def _trim(self) -> None:
        """Once in a process, drops the older half of a full cache."""
        if self._is_trimmed:
            return
        self._is_trimmed = True
        if len(files := list(os.scandir(self._folder))) >= MAX_CACHED_KERNELS:
            for file in sorted(files, key=lambda file: file.stat().st_mtime)[: len(files) // 2]:
                Path(file).unlink(missing_ok=True)
