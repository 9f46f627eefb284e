"""Dynamo, Inductor and the tracers."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opwatch._torch.dispatch import dispatch_modes
from opwatch._torch.tensors import is_transformed

_C: Any = torch._C

F = TypeVar("F", bound=Callable[..., Any])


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


def skip_dispatcher(op: Any, run: Callable[..., Any]) -> None:
    """Let a compiled graph call `run`, which implements `op`, without the dispatcher's cost.

    The op's first argument is a tensor, which a tracer replaces with a subclass.
    """
    dispatched, is_profiled = op._op, _C._autograd._profiler_enabled

    @not_compiled_itself
    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = not kwargs and type(args[0]) is torch.Tensor
        if not is_plain or torch.is_grad_enabled() or dispatch_modes() or is_profiled():
            return dispatched(*args, **kwargs)
        compiler = swap_compiler(None)
        try:
            return run(*args)
        finally:
            swap_compiler(compiler)

    op._op = call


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
