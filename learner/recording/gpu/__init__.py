"""Fuses a tape's small operations into a few launches on a GPU, through LLVM's NVPTX target.

    operations ─lowering→ statements ─fusion→ kernels ─launches, threads→ LLVM IR ─driver→ PTX

The rules, the fusion and the writer of IR are those of `compiler/`. Start at `program.py`.
"""
