"""Compiles a tape's operations to machine code for this CPU, through LLVM.

    operations ─lowering→ statements ─fusion→ kernels ─loops, products→ LLVM IR ─jit→ code

Every shape, stride and constant is known from the recording, so each kernel is made for exactly
one job. `program.py` runs the stages, and is the place to start reading.
"""
