"""Every private PyTorch API that opwatch uses, so that a new release breaks one file."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache, reduce
from importlib import import_module
from operator import getitem, or_
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

# Devices

#: The handle of a GPU's current stream, without the cost of a `torch.cuda.Stream`.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]

# Dispatch

# A context in which ops skip every dispatch mode, ours and the user's.
no_dispatch: Callable[[], Any] = _C._DisableTorchDispatch

# A context in which `torch.func` transforms do not wrap new tensors.
no_transforms: Callable[[], Any] = _C._DisableFuncTorch

#: How many dispatch modes see this thread's ops now.
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack

# Whether a `__torch_function__`, of one of these arguments or of a mode, would see a call.
has_torch_function: Callable[[tuple[Any, ...]], bool] = _C._has_torch_function
no_torch_function: Callable[[], Any] = _C.DisableTorchFunction

is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
FakeTensor = torch._subclasses.FakeTensor
_PLAIN_DISPATCH = _C._disabled_torch_dispatch_impl


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper costs 2 us an op, and nothing compiles while the mode is on


def add_mode(mode: DispatchMode) -> None:
    """Put `mode` beneath this thread's other modes, whose `with` blocks may end before ours."""
    others = [each for each in _pop_modes() if each is not mode]
    for each in (mode, *others):
        _C._push_on_torch_dispatch_stack(each)


def remove_mode(mode: DispatchMode) -> bool:
    """Take `mode` off this thread's stack, and say whether it was there."""
    modes = _pop_modes()
    for each in modes:
        if each is not mode:
            _C._push_on_torch_dispatch_stack(each)
    return mode in modes


def _pop_modes() -> list[Any]:
    count = _C._len_torch_dispatch_stack()
    if count and _C._get_dispatch_stack_at(0).is_infra_mode():  # they keep their own slots
        count = sum(not _C._get_dispatch_stack_at(i).is_infra_mode() for i in range(count))
    return [_C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def schema_of(func: Any) -> Any | None:
    """None for a higher-order operator."""
    return getattr(func, "_schema", None)


# Functions that take just the arguments of a common op, and parse them in microseconds less.
_BINDINGS: dict[str, Any] = {
    **{f"aten.{name}.default": getattr(_C.TensorBase, name) for name in ("detach", "t", "relu_")},
    "aten.transpose.int": _C.TensorBase.transpose,
    **{
        f"aten.{name}.default": getattr(_C._VariableFunctions, name)
        for name in ("mm", "addmm", "bmm", "convolution", "cudnn_batch_norm", "native_layer_norm")
    },
}


def entry_of(func: Any) -> Callable[..., Any]:
    """The quickest way to call `func`."""
    if type(func) is not torch._ops.OpOverload:
        return func  # type: ignore[no-any-return]
    return _BINDINGS.get(str(func), func._op)  # type: ignore[no-any-return]


def _key_set(*names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names))


_LAZY_VIEW_KEYS = _key_set("Conjugate", "Negative", "ZeroTensor")


def as_outside_modes(func: Any, reached_through: str | None) -> Callable[..., Any]:
    """`func` for a dispatch mode to call, if its kernel may call other ops.

    PyTorch switches off every dispatch key above a mode, so the inner ops would read a conjugate
    or negative view as its plain memory, and would miss autocast. The mode cannot see whether an
    outer op's autocast rule has switched that off. So the caller's autocast comes back only if the
    outer op is known, as `reached_through`, and has no rule.
    """
    if type(func) is not torch._ops.OpOverload:
        return func  # type: ignore[no-any-return]
    entry = entry_of(func)
    has_rule = _C._dispatch_has_kernel_for_dispatch_key
    is_dispatched = reached_through and _C._dispatch_has_kernel(reached_through)  # unlike `prim`'s
    keys = ("AutocastCPU", "AutocastCUDA") if is_dispatched else ()
    unruled = [key for key in keys if not has_rule(reached_through, key)]
    autocast = _key_set(*unruled) if unruled else None

    def call(*args: Any, **kwargs: Any) -> Any:
        excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEW_KEYS
        if autocast is not None:
            with _C._RestorePythonTLSSnapshot():
                excluded -= autocast - _C._dispatch_tls_local_exclude_set()
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            return entry(*args, **kwargs)

    return call


def has_own_dispatch(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH) is not _PLAIN_DISPATCH


def aten_overload(name: str) -> Any:
    """By a name like `mean` or `mean.dim`. None if this release of PyTorch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def listen_to_op(name: str, heard: Callable[[dict[str, Any], Any], None]) -> Callable[[], None]:
    """Have `heard` get the arguments, by name, and the result of each call. Returns the undo.

    Every call passes the key BackendSelect, just above its real kernel, and only ops that make a
    tensor from nothing have a kernel there.
    """
    op = aten_overload(name)
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    defaults = {each.name: each.default_value for each in op._schema.arguments}

    @not_compiled_itself
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = swap_compiler(None)
        try:
            with no_torch_function():
                result = op._handle.redispatch_boxed(keys & below, *args, **kwargs)
                heard(defaults | dict(zip(defaults, args, strict=False)) | kwargs, result)
        finally:
            swap_compiler(compiler)
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


# Function modes

transforms_are_active: Callable[[], bool] = _C._are_functorch_transforms_active


def add_function_mode(mode: Any) -> None:
    """Put `mode` beneath the script's own, but above that of `set_default_device`.

    That one must be lowest. The one of `with torch.device(...)`, which has no `old_device`, is
    pushed and popped like any other.
    """
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    modes.insert(bool(modes) and hasattr(modes[0], "old_device"), mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def remove_function_mode(mode: Any) -> None:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for each in reversed(modes):
        if each is not mode:
            _C._push_on_torch_function_stack(each)


# Tensors


def stored_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain strided tensor that holds this rank's values. None if there are no values."""
    any_tensor: Any = tensor
    if is_transformed(tensor):
        return stored_values(_C._functorch.get_unwrapped(tensor))
    if tensor.is_meta or isinstance(tensor, FakeTensor) or nn.parameter.is_lazy(tensor):
        return None
    if is_traceable_wrapper_subclass(tensor):  # DTensor, jagged tensors, quantized weights
        inner = [getattr(tensor, name) for name in any_tensor.__tensor_flatten__()[0]]
        inner = [part for part in inner if isinstance(part, torch.Tensor)]
        best = next((p for p in inner if p.is_floating_point() or p.is_complex()), None)
        return None if best is None else stored_values(best)
    if has_own_dispatch(type(tensor)):
        inner_tensor = next((v for v in vars(tensor).values() if torch.is_tensor(v)), None)
        return None if inner_tensor is None else stored_values(inner_tensor)
    if tensor.is_sparse:
        return tensor._values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.detach().values()
    return tensor


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_shard(parameter: torch.Tensor) -> bool:
    """Whether other ranks may hold other parts of it, as under FSDP or ZeRO 3."""
    return is_distributed(parameter) or not _SHARD_MARKS.isdisjoint(vars(parameter))


_SHARD_MARKS = frozenset({"_fsdp_flattened", "ds_id", "full_tensor"})


def whole_value(value: Any) -> torch.Tensor | None:
    """A copy of a scalar tensor, unless it would take a collective to know it."""
    if is_distributed(value):
        value = value.to_local() if all(p.is_replicate() for p in value.placements) else None
    return value.detach().reshape(()).clone() if torch.is_tensor(value) else None


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place change, other than one through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def outside_inference() -> AbstractContextManager[None]:
    """For memory that is kept: training can neither change nor save an inference tensor."""
    return _leave_inference() if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _leave_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():  # the first would switch gradients on
        yield


def norms_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each one's L2 norm, in a float32 vector."""
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(list(tensors), 2, torch.float32))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


# Autograd

current_node: Callable[[], Any] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
# Several times cheaper than `torch.no_grad()`.
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def output_shape(node: Any, output: int) -> torch.Size | None:
    try:
        return torch.Size(node._input_metadata[output].shape)
    except (IndexError, RuntimeError, TypeError):  # a nested tensor's is not a list of numbers
        return None


@cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_checkpointed(node: Any) -> bool:
    if node.name() == "CheckpointFunctionBackward":
        return True
    kind: type = type(node)
    for name in _saved_fields(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # it has been freed, which backward is about to tell the loop
            return False
        for each in saved if isinstance(saved, tuple) else (saved,):
            hook = getattr(each, "unpack_hook", None)
            if getattr(hook, "__module__", None) == "torch.utils.checkpoint":
                return True
    return False


def reduced_axes(node: Any) -> tuple[int, ...]:
    """For the node of a mean or a sum along some axes."""
    return node._saved_dim or ()


def in_custom_function() -> bool:
    """Whether gradients are off only because an autograd Function's forward is running."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def builds_graph() -> bool:
    """Whether a backward can follow. A reentrant checkpoint's forward runs without gradients."""
    return torch.is_grad_enabled() or in_custom_function()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """In an op's implementation, record a graph that no checkpoint takes for its own."""
    keys = _C.DispatchKey
    with (
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.enable_grad(),
    ):
        yield


_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


def custom_function_call() -> tuple[Any, tuple[Any, ...], dict[str, Any], FrameType] | None:
    """The outermost autograd Function that is running: its `apply`, its arguments and its frame."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _APPLY]
    if not frames:
        return None
    names = frames[-1].f_locals
    return names["cls"].apply, names["args"], names["kwargs"], frames[-1]


def is_custom_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which autocast is on."""
    if not _C._is_any_autocast_enabled():
        return {}
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def saved_tensor_hook() -> object | None:
    """The innermost pack hook. A checkpoint that is not reentrant has one of its own."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


# Compilation


def never_compiled(function: F) -> F:
    """Keep Dynamo out of `function` and of everything that it calls."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def not_compiled_itself(function: F) -> F:
    """Keep Dynamo from starting at `function`. What that calls is compiled as it would be."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


# Gives this thread's new frames to a callback of Dynamo's, or to none. Returns the one before.
swap_compiler: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame


def call_with_compiler(compiler: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a caller that has swapped `compiler` out."""
    swap_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        swap_compiler(None)


def traced_below_dynamo(function: F) -> F:
    """Dynamo records one call of `function`, and the backend traces the ops that it runs."""
    torch.fx.node.has_side_effect(function)
    return torch.compiler.allow_in_graph(function)  # type: ignore[no-any-return]


def run_while_tracing(function: F) -> F:
    """Dynamo calls `function` as it traces, and takes the result for a constant."""
    return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return]


@run_while_tracing
def is_traced_to_run() -> bool:
    """While Dynamo traces: whether the graph stays in this process, as an export does not."""
    return not (_traced_graph().export or torch.compiler.is_exporting())


def _traced_graph() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output


def allow_effects() -> str | None:
    """While Dynamo traces: ready the graph for effects, or name the operator that forbids them."""
    graph = _traced_graph()
    in_ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    if in_ddp and not hasattr(graph, "opwatch_unlifts"):
        # Inductor sets this itself. Without it, DDP's split graphs take a token for an output.
        unlifting = sys.modules["torch._functorch.config"].patch(unlift_effect_tokens=True)
        graph.compiler_fn, graph.opwatch_unlifts = unlifting(graph.compiler_fn), True
    tracer = graph.current_tracer
    while tracer.parent is not None:
        name = getattr(tracer.source_target, "__name__", str(tracer.source_target))
        if name not in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
            return name
        tracer = tracer.parent
    return None


def inlined_call_number(name: str) -> int:
    """While Dynamo traces: tells the inlined calls of functions `name` apart. 0 is outside all."""
    graph = _traced_graph()
    frame = graph.current_tx
    while frame.parent is not None and frame.f_code.co_name != name:
        frame = frame.parent
    if frame.parent is None:
        return 0
    numbers = vars(graph).setdefault("opwatch_calls", itertools.count(1))
    return vars(frame).setdefault("opwatch_call", next(numbers))  # type: ignore[no-any-return]


def is_plain_in_graph(tensor: torch.Tensor) -> bool:
    """Whether a tensor, or a tracer's stand-in for it, can be given to a custom op as it is."""
    unusual = is_traceable_wrapper_subclass(tensor) or is_transformed(tensor)
    return not unusual and tensor.layout == torch.strided


def run_once_in_order(op: Any) -> Callable[..., Any]:
    """`op`, which the compiler then neither drops, reorders, recomputes nor captures."""
    effects: Any = import_module("torch._higher_order_ops.effects")
    effects._register_effectful_op(op, effects._EffectType.ORDERED)
    torch.fx.node.has_side_effect(op)
    tracing_mode = import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode
    # An effect hides the tag `cudagraph_unsafe` from Inductor. The default serves other threads.
    inductor: Any = import_module("torch._inductor.config")
    inductor._config["custom_should_partition_ops"].default.append(op.name())

    def call(*args: Any) -> Any:
        if (mode := tracing_mode()) is None:
            return op(*args)
        if op.name() not in inductor.custom_should_partition_ops:
            inductor.custom_should_partition_ops.append(op.name())
        nodes = mode.tracer.graph.nodes
        before = len(nodes)
        result = op(*args)
        for node in itertools.islice(reversed(nodes), len(nodes) - before):
            if node.target in (effects.with_effects, getitem):
                node.meta.pop("recompute", None)  # A checkpoint's mark.
        return result

    return call


def around_backend(around: Callable[[Any, Callable[[], Any]], Any]) -> tuple[Any, str, Any]:
    """What to replace to have `around(graph, compile)` give the code for each captured graph."""
    owner = import_module("torch._dynamo.output_graph").OutputGraph
    original = owner.call_user_compiler

    def call_user_compiler(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        if self.export or torch.compiler.is_exporting() or self.package is not None:
            return original(self, graph, *args, **kwargs)
        return around(graph, lambda: original(self, graph, *args, **kwargs))

    return owner, "call_user_compiler", call_user_compiler


def size_hint(size: Any) -> int:
    """A symbolic size as it was when it was traced, without a guard on it."""
    return size if isinstance(size, int) else size.node.hint or 0


def forget_compiled_code() -> None:
    """Have Dynamo trace each function again at its next call."""
    sys.modules["torch._dynamo"].reset_code_caches()


class EagerStance:
    """Makes compiled code run eagerly, and leaves the script's own stance as the script set it."""

    def __init__(self) -> None:
        self._ours: Any = None
        self._theirs: Any = None

    @property
    def held(self) -> bool:
        return self._ours is not None

    def hold(self, eager: bool) -> None:
        if not eager and self._ours is None:
            return
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        if eager and frames._stance is self._ours:
            return
        if self._ours is not None:
            # In place, since a `with set_stance(...)` of the script may yet put this object back.
            vars(self._ours).update(vars(self._theirs))
            self._ours = None
        if eager:
            self._ours = frames.DynamoStance("force_eager")
            self._theirs, frames._stance = frames._stance, self._ours


def is_inside_compiled() -> bool:
    return any(is_compile_wrapper(frame) for frame, _ in traceback.walk_stack(None))


def before_compiled(notify: Callable[[], None]) -> list[tuple[Any, str, Any]]:
    """What to replace, and with what, to have `notify` called before a compiled function runs.

    Also before TorchScript traces a module, even through a name imported before our patches.
    """
    frames: Any = sys.modules["torch._dynamo.eval_frame"]
    tracing: Any = sys.modules["torch.jit._trace"]
    from_stance, make = frames._callback_from_stance, tracing.make_module

    def callback_from_stance(callback: Any) -> Any:
        if callback is not None:  # else the function is one that is never compiled
            notify()
        return from_stance(callback)

    def make_module(*args: Any, **kwargs: Any) -> Any:
        notify()
        return make(*args, **kwargs)

    return [
        (frames, "_callback_from_stance", callback_from_stance),
        (tracing, "make_module", make_module),
    ]


def is_compile_wrapper(frame: Any) -> bool:
    code = frame.f_code
    return bool(code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py"))


def is_called_by_compiled_code(frame: Any) -> bool:
    while frame is not None and not is_compile_wrapper(frame):
        frame = frame.f_back
    return frame is not None


# Tracing

is_tracing: Callable[[], bool] = _C._is_tracing


def tracers() -> list[tuple[Any, str]]:
    """The functions that run a model to trace it or to check a trace, as owner and name."""
    inner = sys.modules["torch.jit._trace"]
    places = (
        (inner, "_trace_impl"),
        (inner, "_check_trace"),
        (torch.jit, "trace_module"),
        (torch.jit, "_get_trace_graph"),  # the older ONNX exporter's
        (torch.export.ExportedProgram, "run_decompositions"),  # the newer one's
    )
    return [(owner, name) for owner, name in places if name in vars(owner)]


# Modules

conv2d_forward = nn.Conv2d._conv_forward
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DeepSpeedEngine": "module",
}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside an engine, or a DDP, checkpoint or compile wrapper."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_CHILD and kind.__module__.startswith(("torch.", "deepspeed.")):
            return module._modules.get(_WRAPPED_CHILD[kind.__name__])
    return None


def uncompiled(module: nn.Module, to_call: bool) -> nn.Module:
    """The module in a compile wrapper, which holds `__call__` as it once was, and so may hide it.

    If it is `to_call` in the wrapper's place, a wrapper with hooks stays.
    """
    inner = module._modules.get("_orig_mod")
    hooked = to_call and (module._forward_hooks or module._forward_pre_hooks)
    return module if inner is None or hooked or "forward" not in vars(module) else inner


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return getattr(module, "_modules", {})  # a module under construction has none yet


def is_initializing(module: nn.Module) -> bool:
    """Whether it is a lazy module whose first call has yet to fill its parameters."""
    return "_initialize_hook" in vars(module)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, so that a replaced parameter is found under its name."""
    return module._parameters


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What its class has set on it, beside parameters, buffers and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_joined(ddp: nn.Module) -> bool:
    """Whether DDP runs under `Join`, where ranks take different numbers of steps."""
    return bool(ddp._join_config.enable)  # type: ignore[union-attr]


def communication_hooks(ddp: nn.Module) -> list[tuple[Callable[..., Any], Any]]:
    """Each hook that was registered with DDP, and its state."""
    return ddp._comm_hooks  # type: ignore[return-value]


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """The hooks on its gradient."""
    return list((tensor._backward_hooks or {}).values())


# FSDP1

FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


class Flat(NamedTuple):
    parameter: Any
    #: This rank's part of it, also while the parameter is gathered.
    shard: torch.Tensor
    #: With `use_orig_params`, the model's own parameters in it.
    originals: list[nn.Parameter] | None
    #: The ranks that it is spread over. None if each has all of it.
    group: Any


class FlatPart(NamedTuple):
    """One of the model's parameters in a flat one."""

    places: list[tuple[int, str]]
    shape: torch.Size
    strides: tuple[int, ...] | None
    #: Where this rank's elements begin in its shard and in the parameter, and how many they are.
    offset: int
    start: int
    length: int


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(FSDP1), "FullyShardedDataParallel", ()))


def has_flat_parameter(module: nn.Module) -> bool:
    return vars(module).get("_handle") is not None and is_fsdp1(module)


def flat_unit(fsdp: Any) -> Flat:
    handle = fsdp._handle
    flat, group = handle.flat_param, handle.process_group if handle.uses_sharded_strategy else None
    return Flat(flat, vars(flat).get("_local_shard", flat), flat._params, group)


def flat_parts(flat: Any) -> list[FlatPart]:
    tied: dict[tuple[int, str], list[tuple[int, str]]] = {}
    for each in flat._shared_param_infos:
        first = id(each.prim_module), each.prim_param_name
        tied.setdefault(first, []).append((id(each.module), each.param_name))
    parts = []
    for at, (info, own) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        place = id(info.module), info.param_name
        strides = None if flat._contiguities[at] else flat._strides[at]
        run = own.offset_in_shard or 0, own.intra_param_start_idx or 0, own.numel_in_shard or 0
        parts.append(FlatPart([place, *tied.get(place, ())], flat._shapes[at], strides, *run))
    return parts


def set_flat_gradients_aside(fsdp: Any) -> Callable[[], None]:
    """Returns what puts them back."""
    flat = fsdp._handle.flat_param
    owners = [flat, *(flat._params or ()), *(flat._shared_params or ())]
    gradients, unused = [each.grad for each in owners], list(flat._is_grad_none_mask or ())
    if (offloaded := vars(flat).get("_cpu_grad")) is not None:
        flat._cpu_grad = torch.zeros_like(offloaded, pin_memory=offloaded.is_pinned())
    for each in owners:
        each.grad = None

    def put_back() -> None:
        for owner, gradient in zip(owners, gradients, strict=True):
            if gradient is None or (gradient.shape, gradient.dtype) == (owner.shape, owner.dtype):
                owner.grad = gradient
            else:  # FSDP gets round the checks of `grad` in the same way.
                owner.grad = torch.empty_like(owner)
                owner.grad.data = gradient
        if unused:
            flat._is_grad_none_mask[:] = unused
        if offloaded is not None:
            flat._cpu_grad = offloaded

    return put_back


# Process groups

_OUR_GROUPS = "opwatch-"
# For each default group, how many groups we have made over each set of ranks.
_groups_made: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


def process_groups() -> list[torch.distributed.ProcessGroup]:
    """Every process group that this rank is in."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def timeout_of(group: Any) -> timedelta:
    backends = (group._get_backend(device) for device in group._device_types)
    options = [each.options for each in backends if hasattr(each, "options")]
    default: timedelta = torch.distributed.constants.default_pg_timeout
    return max((each._timeout for each in options), default=default)


class _GroupNames(dict[Any, str]):
    """Up to 2.13, PyTorch salts a new group's name with this length, so ours must not add to it."""

    def __len__(self) -> int:
        return sum(not name.startswith(_OUR_GROUPS) for name in self.values())


def unnumbered_group(ranks: list[int], backend: str, timeout: timedelta) -> Any:
    """A group that only its members make, and that does not change the names of later ones.

    `new_group` names a group by counting, so ranks that count one more would never meet again.
    """
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._get_default_group()
    members = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
    made = _groups_made.setdefault(world, Counter())
    made[members] += 1
    if len(ranks) < world.size():
        c10d._pg_names = _GroupNames(c10d._pg_names)
    # With a bound device, NCCL would split the default group, which takes all of its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            c10d.Backend(backend),
            c10d._get_default_store(),
            f"{_OUR_GROUPS}{members}-{made[members]}",
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


# Optimizers

_GATED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


# The optimizers that have all their state, each with what that was found for.
_gateable: WeakKeyDictionary[torch.optim.Optimizer, Any] = WeakKeyDictionary()
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def step_cells(kind: type) -> list[CellType]:
    """Where PyTorch's wrappers, which run the hooks of `step()`, keep the functions that they call.

    Every route to an update leads through one, also a reference that a scheduler took earlier.
    """
    cells, seen = [], set()
    pending = [vars(each).get("step") for each in kind.__mro__]
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            closure = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            if function.__code__ is _STEP_WRAPPER:
                cells.append(closure["func"])
            else:  # someone has wrapped the wrapper
                pending += [*inspect.getclosurevars(function).nonlocals.values()]
                pending.append(getattr(function, "__wrapped__", None))
    return cells


def has_step_wrapper(kind: type[torch.optim.Optimizer]) -> bool:
    """False for a class whose instances have never called `Optimizer.__init__`."""
    return hasattr(kind.step, "hooked")


def can_gate(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether a `found_inf` on `device` turns the coming update into one that changes nothing."""
    if type(optimizer) not in _GATED or hasattr(optimizer, "found_inf"):
        return False
    state, groups = optimizer.state, optimizer.param_groups
    if not all(group.get("fused") for group in groups):
        return False
    key = device, len(state), [len(group["params"]) for group in groups]
    if _gateable.get(optimizer) == key:
        return True
    # The optimizer copies the flag to other devices without waiting for it.
    if any(p.device != device for group in groups for p in group["params"]):
        return False
    # A gated first step would still create state, and SGD would leave it uninitialised.
    with_state = (group for group in groups if group.get("momentum", 1))
    lacking = [p for g in with_state for p in g["params"] if p.requires_grad and p not in state]
    if not lacking and all(p.requires_grad for group in groups for p in group["params"]):
        _gateable[optimizer] = key
    return all(p.grad is None for p in lacking)


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale on its device; `get_scale()` would wait for it."""
    return scaler._scale if scaler.is_enabled() else None


def unscaled_optimizers(scaler: torch.amp.GradScaler) -> set[int]:
    """The ids of those whose gradients it has unscaled since its last `update()`."""
    states = scaler._per_optimizer_states
    return {key for key, state in states.items() if state["stage"].name != "READY"}


def clip_cell(function: Any) -> CellType | None:
    """Where a clipping function keeps what it calls. Every imported name leads through it."""
    while isinstance(function, FunctionType):
        if function.__code__.co_name == "_no_grad_wrapper" and function.__closure__:
            return function.__closure__[0]
        function = getattr(function, "__wrapped__", None)
    return None


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def prefixed_store(prefix: str) -> Any:
    return _C._distributed_c10d.PrefixStore(prefix, default_store())


# DataLoader

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"


class LoaderSetup(NamedTuple):
    dataset: Any
    collate: Callable[[Any], Any]
    #: It makes batches of samples, as against passing on the data set's items.
    collates: bool
    has_workers: bool
    worker_init: Callable[[int], None] | None
    start_method: str | None


def loader_setup(iterator: Any) -> LoaderSetup | None:
    """None unless the data set is map-style."""
    if iterator._dataset_kind != torch.utils.data.dataloader._DatasetKind.Map:
        return None
    workers = getattr(iterator, "_workers", ())
    return LoaderSetup(
        iterator._dataset,
        iterator._collate_fn,
        iterator._auto_collation,
        bool(iterator._num_workers),
        getattr(iterator, "_worker_init_fn", None),
        workers[0]._start_method if workers else None,
    )


def next_task(iterator: Any) -> tuple[object, int]:
    """The pass over the sampler, and the number under which its next indices go to a worker."""
    return iterator._sampler_iter, getattr(iterator, "_send_idx", 0)


def open_tasks(iterator: Any) -> set[int] | None:
    """Those whose batches the loop has not got yet. None without workers."""
    return set(iterator._task_info) if hasattr(iterator, "_task_info") else None


@contextmanager
def collating_with(iterator: Any, collate: Callable[[Any], Any]) -> Iterator[None]:
    """For a loader without workers."""
    fetcher = iterator._dataset_fetcher
    before, fetcher.collate_fn = fetcher.collate_fn, collate
    try:
        yield
    finally:
        fetcher.collate_fn = before
