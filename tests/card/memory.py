"""Which tensors are on the emulated card, and what CUDA allows to be done with them."""

import weakref
from functools import cache, partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from repertory.learner.recording.operations import Operation, tensors

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Card(TorchDispatchMode):
    """`waits` names each operation for which the host has waited, and `strays` each that took a CPU
    tensor for a number, which a graph would freeze. `launches` counts operations that computed."""

    def __init__(self):
        super().__init__()
        self.waits, self.strays, self.launches = [], [], 0
        self.sync_mode, self.capture = 0, None
        self.storages, self.generators, self.default_generator = weakref.WeakSet(), {}, None
        # Whether the Python call in progress works on the card. What it makes in C++ is then there.
        self.is_in_use = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return torch._C._has_storage(tensor) and tensor.untyped_storage() in self.storages

    def take(self, values):
        with torch._C.DisableTorchFunction():
            self.storages.update(tensor.untyped_storage() for tensor in tensors(values))
        return values

    def wait(self, cause):
        self.waits.append(str(cause))
        if self.capture:
            self.capture.is_broken = True
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")
        if self.sync_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def launch(self, call, written=(), generator=None):
        """Makes a call that works on the card's memory, and adds it to any graph being captured."""
        self.launches += 1
        if self.capture:
            self.capture.add(call, written, generator)
        return call()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(op):  # Inference mode hands these over whole.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view or op.namespace == "profiler":
            return op(*args, **kwargs)
        given = tensors((args, kwargs))
        on_host = [tensor for tensor in given if not self.holds(tensor)]
        has_card, device = len(on_host) < len(given), kwargs.get("device")
        to_card = has_card
        if device is not None:
            to_card = device.type == "cuda" or self.is_in_use
            kwargs = kwargs | {"device": CPU} if to_card else kwargs
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if op is aten.copy_.default:
            to_card = self.holds(args[0])
        operation = Operation(op, args, kwargs, [])
        if op in (aten.copy_.default, aten._to_copy.default):
            if to_card != self.holds(given[-1]) and not (
                kwargs.get("non_blocking") or any(args[2:])
            ):
                self.wait("a blocking copy")
        elif has_card:
            self._check(operation, on_host)
        generator = self._generator(operation, to_card)
        if not to_card:
            return op(*args, **kwargs)
        return self._run(operation, generator)

    def _check(self, operation, on_host):
        op, args, *_ = operation
        indices = tensors(args[1]) if op.overloadpacket in _INDEXING else None
        if indices is None:
            if not _READS_VALUES.isdisjoint(op.tags) or op is aten._linalg_check_errors.default:
                self.wait(op)
        elif any(each.dtype == torch.bool or not self.holds(each) for each in indices):
            self.wait(op)
        for tensor in on_host:
            if indices and self.holds(args[0]) and any(tensor is each for each in indices):
                continue
            is_changed = any(tensor is each for each in operation.mutated)
            if tensor.dim() or is_changed or op.overloadpacket in (aten.cat, aten.stack):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:0 and cpu! ({op})"
                )
            self.strays.append(str(op))

    def _generator(self, operation, on_card):
        if not operation.is_random:
            return None
        for value in *operation.args, *operation.kwargs.values():
            if isinstance(value, torch._C.Generator):
                if (value._cdata in self.generators) != on_card:
                    wanted = "cuda" if on_card else "cpu"
                    raise RuntimeError(f"Expected a '{wanted}' device type for generator")
                return self.generators.get(value._cdata)
        return self.default_generator

    def _run(self, operation, generator):
        op, args, kwargs, _ = operation
        if not _computes(op):
            result = self.take(op(*args, **kwargs))
            if self.capture and "empty" in op.name():
                self.capture.note_made(tensors(result))
            return result
        if not self.capture:
            return self.take(self.launch(lambda: self._compute(op, args, kwargs, generator)))
        frozen, outputs = (self._frozen(args), self._frozen(kwargs)), []

        def call():
            result = self._compute(op, *frozen, generator)
            for output, fresh in zip(outputs, tensors(result), strict=False):
                output.copy_(fresh)
            return result

        result = self.launch(call, operation.mutated, generator)
        if op._schema.is_mutable and not any(r.alias_info is None for r in op._schema.returns):
            changed = operation.mutated[: len(op._schema.returns)]
            return tuple(changed) if len(changed) > 1 else next(iter(changed), None)
        outputs += [tensor.detach() for tensor in tensors(result)]
        self.capture.note_made([tensor for tensor in outputs if not self.holds(tensor)])
        return self.take(result)

    def _compute(self, op, args, kwargs, generator):
        if generator is not self.default_generator:
            return op(*args, **kwargs)
        # Dropout takes no generator, so the card's own stands in the CPU's place.
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(before)

    def _frozen(self, value):
        """As a graph keeps it: the card's memory by its address, and all else by its value."""
        if isinstance(value, Tensor):
            return value.detach() if self.holds(value) else value.clone()
        if isinstance(value, dict):
            return {name: self._frozen(item) for name, item in value.items()}
        return type(value)(map(self._frozen, value)) if isinstance(value, tuple | list) else value


@cache
def _is_composite(op):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")


@cache
def _computes(op):
    is_bare = "empty" in op.name() or op is aten._unsafe_view.default
    return not (is_bare or torch.Tag.inplace_view in op.tags)


class PythonCalls(TorchFunctionMode):
    """The calls that never reach the dispatcher, since C++ takes every tensor for the CPU's."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        card, kwargs, name = self._card, kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            if card.holds(args[0]):
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        has_card = any(map(card.holds, tensors((args, kwargs))))
        if has_card and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        if has_card and name in ("tolist", "__repr__", "__deepcopy__"):
            if name != "__deepcopy__":
                card.wait(name)
            with _disable_current_modes():
                return card.take(func(*args, **kwargs))
        device = kwargs.get("device")
        to_card = has_card if device is None else torch.device(device).type == "cuda"
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and (to_card or has_card):
            if name == "tensor" and has_card and not isinstance(args[0], Tensor):
                card.wait("torch.tensor() of tensors")
                to_card = to_card and device is not None
            made = func(*args, **kwargs | {"device": CPU})
            return self._move("to", made, CUDA if to_card else CPU)
        before, card.is_in_use = card.is_in_use, to_card
        try:
            return func(*args, **kwargs)
        finally:
            card.is_in_use = before

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args = (name,)
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "non_blocking": non_blocking}
        options |= {"memory_format": layout} if layout else {}
        if device is not None and device.type != tensor.device.type:
            return aten._to_copy.default(tensor, device=device, **options)
        card = self._card
        before, card.is_in_use = card.is_in_use, card.holds(tensor)
        try:
            return tensor.to(copy=copy, **options)
        finally:
            card.is_in_use = before
