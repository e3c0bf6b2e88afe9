"""The CPU that code is generated for."""

from functools import cache
from typing import NamedTuple


class Target(NamedTuple):
    name: str
    lanes: int  # float32 values in a vector register
    # A product's tile: how many registers hold its sums, and how many of them lie side by side.
    accumulators: int
    tile_vectors: int
    # In LLVM's terms.
    triple: str
    cpu: str
    features: str = ""


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# By the feature that each needs, best first.
INSTRUCTION_SETS = {
    "avx512vl": Target("AVX-512", 16, 24, 4, _X86, "x86-64-v4"),
    "avx2": Target("AVX2", 8, 12, 2, _X86, "x86-64-v3"),
    "sse2": Target("SSE2", 4, 8, 2, _X86, "x86-64"),
    "neon": Target("NEON", 4, 16, 4, _ARM, "generic"),
}


@cache
def host_targets() -> list[Target]:
    """Those that this CPU can run, best first."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        # Every such CPU has NEON. Its name would let LLVM assume more than a sandbox may allow.
        return [INSTRUCTION_SETS["neon"]._replace(triple=triple)]
    features = llvm.get_host_cpu_features()
    found = [
        t._replace(triple=triple) for name, t in INSTRUCTION_SETS.items() if features.get(name)
    ]
    if not found:
        raise RuntimeError(f"there are no kernels for {triple}")
    return [
        found[0]._replace(cpu=llvm.get_host_cpu_name(), features=features.flatten()),
        *found[1:],
    ]
