"""CUDA's driver for the emulated card. It runs a kernel's own IR, compiled for this CPU."""

import ctypes
import re
from functools import cache, partial

import llvmlite.binding as llvm

# Threads run last to first, so that one which relies on an earlier one is caught.
_GRID = """
define void @grid(ptr %arguments, i32 %blocks, i32 %threads, ptr %fault) {{
entry:
  {loads}
  %all = mul i32 %blocks, %threads
  br label %next
next:
  %left = phi i32 [%all, %entry], [%thread, %next]
  %thread = sub i32 %left, 1
  %block = udiv i32 %thread, %threads
  %lane = urem i32 %thread, %threads
  call void @kernel(i32 %block, i32 %lane, ptr %fault{passed})
  %more = icmp ne i32 %thread, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""
_LOAD = """%at{0} = getelementptr ptr, ptr %arguments, i32 {0}
  %cell{0} = load ptr, ptr %at{0}
  %arg{0} = load ptr, ptr %cell{0}
"""
_SIGNATURE = None, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p


class Driver:
    """Stands for libcuda, but takes IR where that takes PTX. It keeps each in `sources`."""

    def __init__(self, card):
        self._card, self.sources = card, []

    def cuModuleLoadData(self, module, image):
        self.sources.append(image.decode())
        module._obj.value = len(self.sources)

    def cuModuleGetFunction(self, function, module, name):
        assert f"@{name.decode()}(" in self.sources[module.value - 1]
        function._obj.value = module.value

    def cuLaunchKernel(self, function, *rest):
        *sizes, stream, arguments, extra = rest
        blocks, *others, threads, y, z, shared_bytes = (size.value for size in sizes)
        assert (others, y, z, shared_bytes, extra) == ([1, 1], 1, 1, 0, None)
        assert blocks and 0 < threads <= 1024 and ctypes.sizeof(arguments) <= 4096
        addresses = [ctypes.c_void_p.from_address(cell).value for cell in arguments]
        call = partial(_run, self.sources[function.value - 1], blocks, threads, addresses)
        if capture := self._card.capture:
            assert stream.value == capture.stream.cuda_stream
            capture.add(call, (), None)
        else:
            self._card.launch(call)


def _run(source, blocks, threads, addresses):
    cells, fault = [*map(ctypes.c_void_p, addresses)], ctypes.c_bool()
    arguments = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
    _compiled(source, len(cells))[0](arguments, blocks, threads, ctypes.byref(fault))
    if fault:
        raise RuntimeError("CUDA error: the kernel has trapped")


@cache
def _compiled(source, count):
    """The grid's function, and the engine that holds its code."""
    heading = "void @kernel(i32 %ctaid, i32 %tid, ptr %fault" + ", " * bool(count)
    source = re.sub(r"declare .*(nvvm|trap).*", "", source)
    source = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"add i32 %\1, 0", source)
    source = source.replace("call void @llvm.trap()", "store i8 1, ptr %fault")
    source = source.replace("ptx_kernel void @kernel(", heading)
    loads = "".join(map(_LOAD.format, range(count)))
    source += _GRID.format(loads=loads, passed="".join(f", ptr %arg{n}" for n in range(count)))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    (module := llvm.parse_assembly(source)).verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return ctypes.CFUNCTYPE(*_SIGNATURE)(engine.get_function_address("grid")), engine
