"""A pretend GPU, which computes on the CPU and is as strict as a real one.

It refuses to mix its tensors with the host's, records each wait, delivers a copy to the host only
when its event is awaited, and replays a graph on the memory that the capture used.
"""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from backends.local import devices

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.masked_select,
    aten._grouped_mm,
)
# Their decompositions would ask the real CUDA libraries what to do.
_KEPT_WHOLE = (aten.scaled_dot_product_attention, aten.rms_norm, aten.conv1d, aten.conv2d)
_KEPT_WHOLE += (aten.log_softmax, aten.softmax)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=CUDA, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), named=None):
        return GPU.run(operation, arguments, named or {})

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        return self.clone()

    def __repr__(self):
        return f"OnGpu{tuple(self.shape)}"


class _Creating(TorchDispatchMode):
    """Catches the operations that name the device but have none of its tensors."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        return GPU.run(operation, arguments, named or {})


def _on_host(value):
    if isinstance(value, OnGpu):
        return value.host
    return CPU if isinstance(value, torch.device) else value


def _compute(operation, arguments, named):
    if operation is aten.mm.dtype:
        return arguments[0].float() @ arguments[1].float()
    if operation is aten.histc.default:  # Only a GPU counts integers.
        return operation(arguments[0].float(), *arguments[1:]).to(arguments[0].dtype)
    result = operation(*arguments, **named)
    if operation.overloadpacket in (aten.empty, aten.new_empty, aten.empty_like):
        result.fill_(
            torch.nan if result.is_floating_point() else -(2**40) if result.itemsize == 8 else 1
        )
    return result


class Pretend:
    def __init__(self):
        self.capability, self.shared_bytes, self.free_bytes = (9, 0), 227 * 2**10, 2**22
        self.log = []
        """Has "wait" and "replay", as they happen."""
        self._refuses_waits = False
        self._capture = None
        self._pinned = None
        self.downloads = []

    def wait(self):
        if self._refuses_waits or self._capture is not None:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.log.append("wait")

    def pin(self, tensor):
        self._pinned = tensor.clone()
        return self._pinned

    def run(self, operation, arguments, named):
        leaves = tree_leaves((arguments, named))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        target = next((each for each in leaves if isinstance(each, torch.device)), None)
        ends_on_gpu = target.type == "cuda" if target else True
        if not any(isinstance(each, OnGpu) for each in tensors) and not (target and ends_on_gpu):
            return operation(*arguments, **named)
        if operation.overloadpacket not in _KEPT_WHOLE:
            with _Creating():
                if (result := _decomposed(operation, arguments, named)) is not NotImplemented:
                    return result
        self._check(operation, arguments, named, tensors, ends_on_gpu)

        again = partial(_compute, operation, *tree_map(_on_host, (arguments, named)))
        result = again()
        if self._capture is not None and not operation.is_view:
            self._capture.append(partial(_redo, again, result))
        if operation._schema.is_mutable and result is _on_host(tensors[0]):
            return tensors[0]
        if not ends_on_gpu:
            return self._download(result) if named.get("non_blocking") else result
        with (
            torch.inference_mode(tensors[0].is_inference()) if operation.is_view else nullcontext()
        ):
            return tree_map(lambda x: OnGpu(x) if isinstance(x, torch.Tensor) else x, result)

    def _check(self, operation, arguments, named, tensors, ends_on_gpu):
        kind = operation.overloadpacket
        hosts = [each for each in tensors if not isinstance(each, OnGpu) and each.dim()]
        if kind in (aten._to_copy, aten.copy_):
            is_async = named.get("non_blocking") or arguments[2:] == (True,)
            is_pinned = all(each is self._pinned for each in hosts) and self._capture is None
            if (hosts or not ends_on_gpu) and not (is_async and is_pinned):
                self.wait()
        elif kind in _INDEXING and isinstance(arguments[0], OnGpu):
            indices = [each for each in arguments[1] if each is not None]
            if any(not isinstance(each, OnGpu) or each.dtype == torch.bool for each in indices):
                self.wait()
        elif hosts and any(isinstance(each, OnGpu) for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        elif kind in _READING:
            self.wait()

    def _download(self, values):
        self.downloads.append((torch.full_like(values, -7), values))
        return self.downloads[-1][0]

    def launch(self, run, kernel, *arguments, **named):
        for each in arguments:
            if isinstance(each, torch.Tensor):
                assert isinstance(each, OnGpu), "a kernel can't read the host's memory"
                assert each.is_contiguous()
        work = partial(run, kernel, *map(_on_host, arguments), **named)
        if self._capture is None:
            _plainly([work])
        else:
            self._capture.append(work)

    @contextmanager
    def capturing(self, graph, *_):
        self._capture = graph.steps
        try:
            yield
        finally:
            self._capture = None

    def set_sync_debug_mode(self, mode):
        self._refuses_waits = mode == "error"

    def properties(self, device):
        return SimpleNamespace(
            multi_processor_count=2,
            shared_memory_per_block_optin=self.shared_bytes,
            total_memory=2**30,
            memory_clock_rate=10**4,
            memory_bus_width=256,
        )


def _decomposed(operation, arguments, named):
    if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operation.decompose(*arguments, **named)
    return NotImplemented


def _redo(compute, first):
    for old, new in zip(tree_leaves(first), tree_leaves(compute()), strict=True):
        if old is not new:
            old.copy_(new)


def _plainly(steps):
    with _disable_current_modes(), torch.inference_mode():
        for step in steps:
            step()


GPU = Pretend()


class Event:
    def record(self, stream):
        self._copies, GPU.downloads = GPU.downloads, []

    def synchronize(self):
        GPU.wait()
        for target, values in self._copies:
            target.copy_(values)


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        GPU.log.append("replay")
        _plainly(self.steps)


class Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        """Everything runs at once, so there is nothing to wait for."""


@contextmanager
def installed():
    """Within the block, cuda:0 exists for each thread that selects it."""

    def set_device(device):
        torch._C._set_only_lift_cpu_tensors(True)  # So that `torch.tensor` uploads in our sight.
        _Creating().__enter__()

    stand_ins = {
        "_lazy_init": lambda: None,
        "set_device": set_device,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (GPU.free_bytes, 2**30),
        "get_device_capability": lambda device=None: GPU.capability,
        "get_device_properties": GPU.properties,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": GPU.capturing,
        "graph_pool_handle": lambda: None,
        "is_current_stream_capturing": lambda: GPU._capture is not None,
        "set_sync_debug_mode": GPU.set_sync_debug_mode,
    }
    # C++ switches to a tensor's device through this table. The CPU's entry does nothing.
    library = ctypes.CDLL(next(Path(torch.__file__).parent.glob("lib/libc10.*")))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    real_guard, guards[1] = guards[1], guards[0]
    run = InterpretedFunction.run
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: GPU.pin(tensor))
        patch.setattr(
            InterpretedFunction, "run", lambda *given, **named: GPU.launch(run, *given, **named)
        )
        # Otherwise `Module.to` swaps each weight's data, which can't change its class.
        patch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
        patch.setattr(devices, "choose_device", lambda name: CPU if name == "cpu" else CUDA)
        patch.setattr(devices, "graph_rows", lambda weights: 24)  # Each row takes milliseconds.
        try:
            yield GPU
        finally:
            guards[1] = real_guard
