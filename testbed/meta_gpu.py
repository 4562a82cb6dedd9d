"""torch's meta device, made as strict as a GPU, and counting what a GPU would do.

An operation on mixed devices fails. Launches and bytes are counted, as is each time that the host
would wait. Values that come from the host are followed on the CPU, so code may branch on them. Any
other value reads as 1, or as false.

A launch is an operator that does work. It moves each of its inputs and outputs once. Autocast, the
choice of an attention kernel and the RMS norm follow torch's rules for CUDA.
"""

import contextlib
import functools
import math
import weakref
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from skerry.common.tensors import layout
from skerry.learner.core.plan import Apply, Encode, Plan
from skerry.learner.device.ranks import Ranks
from skerry.learner.weights import fragments
from skerry.learner.weights.copiers import CudaCopier
from .cards import patched

META, CPU = torch.device("meta"), torch.device("cpu")

_MOST_FOLLOWED = 1 << 25
"""Bytes of one tensor."""
_NO_WORK = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}
_NO_WORK |= {"new_empty_strided", "record_stream", "set_", "_local_scalar_dense"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"scatter_add_", "scatter_", "index_copy_", "index_put_", "index_add_"}
_OVERWRITES = {"copy_", "_foreach_copy_", "zero_", "fill_", "_foreach_zero_"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "equal", "allclose", "_local_scalar_dense"}
_IN_16_BITS = {"linear", "mm", "matmul", "__matmul__", "addmm", "bmm", "baddbmm", "einsum"}
_IN_16_BITS |= {"conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}
_IN_32_BITS = {"softmax", "log_softmax", "cross_entropy", "pow", "__pow__", "rsqrt", "exp", "log"}
_IN_32_BITS |= {"layer_norm", "group_norm", "sum", "cumsum", "softplus", "mse_loss"}
# A list of tensors takes a launch for each 320 chunks of 65,536 values, or for each 64 tensors.
_VALUES_IN_A_LAUNCH, _TENSORS_IN_A_LAUNCH = 320 << 16, 64


def flash_stand_in(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    """What FlashAttention documents of its kernel for rows of unequal length."""
    assert cu_seq_k[-1] == len(key) and max_k == cu_seq_k.diff().max()
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and cu_seq_q[-1] == len(query)
    assert max_q == cu_seq_q.diff().max() and query.stride(-1) == 1
    assert options.get("enable_gqa") or key.shape[1] == query.shape[1]

    def rows_and_ends(bounds):
        row = torch.bucketize(torch.arange(bounds[-1]), bounds, right=True)
        return row, bounds[row] - torch.arange(bounds[-1])

    (row, end), (key_row, key_end) = rows_and_ends(cu_seq_q), rows_and_ends(cu_seq_k)
    back, (left, right) = key_end - end[:, None], options["window_size"]
    mask = (row[:, None] == key_row) & (back >= -right) & ((back <= left) | (left < 0))
    heads = (it.transpose(0, 1) for it in (query, key, value))
    attend = functional.scaled_dot_product_attention
    return attend(*heads, mask, scale=options["scale"], enable_gqa=True).transpose(0, 1)


def _tensors(*values):
    return [it for it in pytree.tree_leaves(values) if isinstance(it, Tensor)]


def size_of(tensor):
    """In bytes. What is broadcast is read once."""
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sides) * tensor.element_size()


def _arguments(op, args, kwargs):
    return dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs


def _written(op, args, kwargs):
    given = _arguments(op, args, kwargs)
    return _tensors([given.get(it.name) for it in op._schema.arguments if it.is_write])


class MetaGpu(contextlib.ExitStack):
    def __init__(self, card):
        super().__init__()
        self.card, self.is_counting = card, True
        self.pinned = {}
        """The sizes of the host memory that is registered with the driver, by address."""
        self._values = weakref.WeakKeyDictionary()
        self.reset()

    def reset(self):
        self.launches, self.bytes, self.waits = Counter(), Counter(), []
        self.unaligned = []
        """The sizes of large 16-bit products that a GPU's fast kernels cannot take."""

    def __enter__(self):
        functions, copier = _Functions(self), functools.cache(CudaCopier)
        patched(self, _streams(self) | _autocast_on_meta(functions))
        patched(
            self,
            {
                "torch.optim.adam._device_dtype_check_for_fused": lambda _: None,
                "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: [
                    "meta"
                ],
                "torch.backends.cuda.can_use_flash_attention": lambda it: self.has_flash(it.query),
                "skerry.learner.weights.anchors.copier_for": copier,
                "skerry.learner.weights.fragments.copier_for": copier,
            },
        )
        self.enter_context(_Operators(self))
        self.enter_context(functions)
        return self

    def has_flash(self, query):
        width = query.shape[-1]
        return self.card.has_flash and query.dtype.itemsize == 2 and width <= 256

    def count(self, name, moved, launches=1):
        if self.is_counting:
            self.launches[name] += launches
            self.bytes[name] += moved

    def as_one_kernel(self, name, function, *tensors):
        """Counts `function` as one launch, and its gradient as one more."""
        return _OneKernel.apply(self, name, function, *tensors)

    def on_host(self, tensor):
        """The same view of the followed values, or None."""
        if not tensor.is_meta:
            return tensor
        if (storage := self._values.get(tensor.untyped_storage())) is None:
            return None
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(storage, *view)

    def follow(self, tensor, values):
        if (size := tensor.untyped_storage().nbytes()) <= _MOST_FOLLOWED:
            self._values[tensor.untyped_storage()] = torch.UntypedStorage(size)
            self.on_host(tensor).copy_(values)

    def forget(self, tensor):
        self._values.pop(tensor.untyped_storage(), None)


def sync_all(gpu, model, name, fragment_count, offload=False):
    """Pushes each fragment, and applies a broadcast. Returns the weights and the last push."""
    cut = layout.split(fragments.specs(fragments.trainable(model)), fragment_count)
    weights = fragments.Weights(model, cut, Ranks(), offload)
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    gpu.reset()
    for fragment in range(fragment_count):
        (push,) = weights.carry_out(Plan(encodes=(Encode(fragment, name),)))
        weights.carry_out(Plan((Apply(fragment, push, False, push, True),)))
    return weights, push


def _streams(gpu):
    """Nothing runs beside the host here, so only the calls' signatures and the waits are kept."""

    class Event:
        def __init__(self, blocking=False):
            self.record, self.query = lambda stream: None, lambda: True
            self.synchronize = lambda: gpu.waits.append("an event")

    class Driver:
        def cudaHostRegister(self, address, size, flags):
            assert size and address % 4096 == 0 and address not in gpu.pinned
            gpu.pinned[address] = size
            return 0

        def cudaHostUnregister(self, address):
            del gpu.pinned[address]

    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    return {
        "torch.cuda.Stream": lambda device: stream,
        "torch.cuda.current_stream": lambda device: stream,
        "torch.cuda.Event": Event,
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.device": contextlib.nullcontext,
        "torch.cuda.cudart": Driver,
        "torch.cuda.check_error": lambda code: None,
        "torch.Tensor.pin_memory": Tensor.clone,
        "torch.Tensor.record_stream": lambda tensor, stream: None,
    }


def _autocast_on_meta(functions):
    """The meta device has no autocast, so it takes the CPU's switch."""

    def for_meta(real):
        def call(*args, **options):
            args = ["cpu" if isinstance(it, str) and it == "meta" else it for it in args]
            options |= {"device_type": "cpu"} if options.get("device_type") == "meta" else {}
            return real(*args, **options)

        return call

    return {
        "torch.autocast.__init__": for_meta(torch.autocast.__init__),
        "torch.is_autocast_enabled": for_meta(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": for_meta(torch.get_autocast_dtype),
        "torch.clear_autocast_cache": functions.casts.clear,
    }


class _OneKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gpu, name, function, *tensors):
        with mock.patch.object(gpu, "is_counting", False):
            output = function(*tensors)
        gpu.count(name, sum(map(size_of, _tensors(tensors, output))))
        ctx.gpu, ctx.name = gpu, name
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    def backward(ctx, *outer):
        saved = ctx.saved_tensors
        inputs = zip(saved, ctx.needs_input_grad[3:], strict=True)
        inner = [torch.empty_like(it) if is_needed else None for it, is_needed in inputs]
        for gradient in _tensors(inner):
            ctx.gpu.forget(gradient)
        moved = sum(map(size_of, _tensors(outer, saved, inner)))
        ctx.gpu.count(f"{ctx.name}_backward", moved)
        return None, None, None, *inner


class _Functions(TorchFunctionMode):
    """What torch decides by the device before it picks an operator."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self.casts = gpu, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if name in ("tensor", "as_tensor") and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": None}).to(META)
        if not any(it.is_meta for it in _tensors(args, kwargs)):
            return function(*args, **kwargs)
        if function == Tensor.data.__set__ and not args[0].is_meta:
            moved = torch.nn.Parameter(args[1], args[0].requires_grad)
            return torch.utils.swap_tensors(args[0], moved)
        if function is Tensor.backward:
            with self:  # So that checkpointed layers are computed again as they were.
                roots = args[:1], (torch.ones_like(args[0]),)
                run = torch.autograd.graph._engine_run_backward
                return run(*roots, False, False, (), allow_unreachable=True, accumulate_grad=True)
        if torch.is_autocast_enabled("cpu") and not {"out", "dtype"} & kwargs.keys():
            args, kwargs = self._autocast(name, (args, kwargs))
        if name == "rms_norm":
            inputs, shape, weight, epsilon = *args[:2], kwargs["weight"], kwargs["eps"]
            norm = lambda *it: function(it[0], shape, it[1], epsilon)  # noqa: E731
            return self._gpu.as_one_kernel(name, norm, inputs, weight)
        if name == "scaled_dot_product_attention":
            return self._attend(*args, **kwargs)
        return function(*args, **kwargs)

    def _autocast(self, name, arguments):
        if name not in _IN_16_BITS | _IN_32_BITS:
            return arguments
        dtype = torch.get_autocast_dtype("cpu") if name in _IN_16_BITS else torch.float32

        def cast(tensor):
            if not tensor.is_floating_point():
                return tensor
            if name in _IN_16_BITS and tensor.is_leaf and tensor.requires_grad:
                if tensor not in self.casts:
                    self.casts[tensor] = tensor.to(dtype)
                return self.casts[tensor]
            return tensor.to(dtype)

        return pytree.tree_map_only(Tensor, cast, arguments)

    def _attend(self, query, key, value, attn_mask=None, *more, **options):
        """Only the flash kernel lets heads share keys, and only the efficient one takes a mask."""
        if attn_mask is None and self._gpu.has_flash(query):
            kernel = "flash_attention"
        else:
            kernel = "efficient_attention" if key.shape[1] == query.shape[1] else "math_attention"

        def attend(*tensors):
            heads = [it.transpose(1, 2).contiguous().transpose(1, 2) for it in tensors[:3]]
            found = functional.scaled_dot_product_attention(*heads, tensors[3], *more, **options)
            return found.transpose(1, 2).contiguous().transpose(1, 2)

        return self._gpu.as_one_kernel(kernel, attend, query, key, value, attn_mask)


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        inputs = _tensors(args, kwargs)
        if op.is_view or not (any(it.is_meta for it in inputs) or kwargs.get("device") == META):
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            if name in ("copy_", "_to_copy") and self._crosses(op, args, kwargs):
                return self._cross(op, args, kwargs)
            if stray := [it for it in inputs if not it.is_meta and it.ndim]:
                if not name.startswith("index"):
                    raise RuntimeError(f"{op} got a tensor of {stray[0].shape} on the CPU")
                self._gpu.waits.append("indexes from the host")
            output = self._run(op, args, kwargs, inputs)
            if name not in _NO_WORK:
                self._count(op, args, kwargs, output)
            return output

    def _crosses(self, op, args, kwargs):
        target = args[0].device if len(args) > 1 else kwargs.get("device") or args[0].device
        return target != args[:2][-1].device

    def _cross(self, op, args, kwargs):
        gpu, source = self._gpu, args[:2][-1]
        if not _arguments(op, args, kwargs).get("non_blocking"):
            gpu.waits.append("a read" if source.is_meta else "a blocking copy to the device")
        gpu.count("copy", size_of(source))
        if len(args) > 1:
            target = args[0]
        else:
            dtype = kwargs.get("dtype") or source.dtype
            target = torch.empty_like(source, dtype=dtype, device=kwargs["device"])
        values = gpu.on_host(source)
        if not target.is_meta:
            return (
                target.fill_(source.dtype != torch.bool) if values is None else target.copy_(values)
            )
        if (known := gpu.on_host(target)) is not None:
            known.copy_(values)
        elif size_of(target) == target.untyped_storage().nbytes():
            gpu.follow(target, values)
        return target

    def _run(self, op, args, kwargs, inputs):
        gpu, name = self._gpu, op.overloadpacket.__name__
        is_known = all(gpu.on_host(it) is not None for it in inputs)
        is_masked = name == "index" and any(it.dtype == torch.bool for it in _tensors(args[1]))
        if name in _SHAPED_BY_VALUES or is_masked:
            gpu.waits.append(name)
            if name == "_local_scalar_dense" and not is_known:
                return torch.tensor(args[0].dtype != torch.bool).to(args[0].dtype).item()
            return self._shaped_by_values(op, args, kwargs, is_known)
        output = op(*args, **kwargs)
        written, outputs = _written(op, args, kwargs), _tensors(output)
        is_small = all(it.untyped_storage().nbytes() <= _MOST_FOLLOWED for it in outputs)
        if not (is_known and is_small) or name == "_varlen_attn_backward":
            for tensor in written:
                gpu.forget(tensor)
        elif name != "_unsafe_view":
            found = _tensors(self._on_host(op, args, kwargs))
            for tensor, values in () if written else zip(outputs, found, strict=False):
                gpu.follow(tensor, values)
        return output

    def _shaped_by_values(self, op, args, kwargs, is_known):
        if not is_known:  # Then it is a masked read, and only its mask is known.
            masks = [it if it is None else self._gpu.on_host(it) for it in args[1]]
            places = [part for it in masks for part in it.nonzero(as_tuple=True)]
            return op(args[0], [it.to(META) for it in places])

        def back(values):
            self._gpu.follow(tensor := torch.empty_like(values, device=META), values)
            return tensor

        return pytree.tree_map_only(Tensor, back, self._on_host(op, args, kwargs))

    def _on_host(self, op, args, kwargs):
        args, kwargs = pytree.tree_map_only(Tensor, self._gpu.on_host, (args, kwargs))
        if op.overloadpacket.__name__ == "_varlen_attn":
            assert self._gpu.has_flash(args[0]) and args[0].dtype == args[1].dtype == args[2].dtype
            options = {"scale": None, "window_size": (-1, -1)} | _arguments(op, args, kwargs)
            return flash_stand_in(**options)
        return op(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))

    def _count(self, op, args, kwargs, output):
        name, written = op.overloadpacket.__name__, _written(op, args, kwargs)
        read = _tensors(args, {key: it for key, it in kwargs.items() if key != "out"})
        if name in _GATHERS:
            moved = sum(map(size_of, [*read[1:], output, output]))
        elif name in _SCATTERS:
            moved = 2 * sum(map(size_of, read[1:]))
        elif name in _OVERWRITES:
            moved = sum(map(size_of, read))
        elif name.endswith("_like") or name.startswith("new_"):
            moved = size_of(output)
        else:
            moved = sum(map(size_of, read + (written or _tensors(output))))
        launches = 1
        if name.startswith(("_foreach", "_fused_adam")):
            values = sum(it.numel() for it in args[0])
            launches = math.ceil(
                max(values / _VALUES_IN_A_LAUNCH, len(args[0]) / _TENSORS_IN_A_LAUNCH)
            )
        self._gpu.count(name, moved, launches)
        if name in ("mm", "addmm", "addmm_") and output.dtype.itemsize == 2:
            self._note_alignment(*args[-2:], output)

    def _note_alignment(self, *matrices):
        """The side along which a matrix is stored, and its stride, must be multiples of 8."""
        sizes = [(it.shape[it.stride(1) == 1], max(it.stride())) for it in matrices]
        is_large = min(side for it in matrices for side in it.shape) >= 64
        if is_large and any(size % 8 for pair in sizes for size in pair):
            self._gpu.unaligned.append([tuple(it.shape) for it in matrices])
