"""Finds the operator and the module in which a NaN or an infinity was born."""

from __future__ import annotations

import math
import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._errors import AnomalyError
from .._finding import Finding
from .modules import named_buffers, named_inputs, named_modules, named_parameters, watch_modules
from .origins import Origin, Origins, Worst, blame, first_indices, storage_of, worst_in
from .tensors import named_tensors

if TYPE_CHECKING:
    from typing_extensions import Self

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)


class detect_anomaly:
    """In a `with` block, checks every operator of the forward and the backward pass.

    A NaN or infinity is a fault once it reaches the model's output, the loss or a gradient. A mask
    of -inf is none, nor is a value that the model throws away. The block then raises AnomalyError;
    with `stop=False` it only sets `finding`. It waits for the device after each operator.
    """

    def __init__(self, model: nn.Module, *, stop: bool = True) -> None:
        self.finding: Finding | None = None
        """The first fault."""
        self._model, self._stop = model, stop
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.finding = None
        probe = _Probe(self._model, self._found)
        with ExitStack() as undo:
            watch_modules(undo, probe.names, probe.enter_module, probe.leave_module)
            undo.enter_context(_BackwardCalls(probe))
            undo.enter_context(_Operators(probe))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _found(self, finding: Finding) -> None:
        if self.finding is not None:
            return
        self.finding = finding
        if self._stop:
            error = AnomalyError(str(finding))
            error.finding = finding
            raise error


class _Probe:
    def __init__(self, model: nn.Module, found: Callable[[Finding], None]) -> None:
        self._model, self._found = model, found
        self.names = named_modules(model)
        self.paused = False
        self._origins = Origins()
        self._modules: list[str] = []
        self._bad_gradient: Finding | None = None
        self._noted_node = _next_node() - 1
        # Autograd numbers its nodes. From each of these numbers on, they were made at that place.
        self._first_nodes: list[int] = []
        self._places: list[tuple[str | None, str]] = []

    def enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._modules and _running_node() is None:
            with self._pause():
                word = f"{self.names[module]} input".strip()
                for path, tensor in named_inputs(args, kwargs):
                    if origin := self._origin_of(tensor, word + path):
                        self._origins.set(tensor, origin)
        self._modules.append(self.names[module])
        self._mark_place(_next_node(), "")

    def leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        # Another hook may have raised before `enter_module` was called.
        if not self._modules or self._modules[-1] != self.names[module]:
            return
        name = self._modules.pop()
        self._mark_place(_next_node(), "")
        if not self._modules and _running_node() is None:
            self._check(output, f"{name} output".strip(), masks_pass=True)

    def run_backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._check(args[0] if args else None, "the loss", with_paths=False)
        result = func(*args, **kwargs)
        # Raising inside the pass would leave the other ranks waiting in its collectives.
        finding, self._bad_gradient = self._bad_gradient, None
        if finding is not None:
            self._found(finding)
        self._check(result, "gradient")
        return result

    def run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        node = _running_node()
        if not self._in_backward():
            self._note_new_node()
        elif hasattr(node, "variable"):
            self._check_gradient(node.variable, args)
        if func.is_view or "empty" in name or name == "resize_" or "c10d" in func.namespace:
            return func(*args, **kwargs)

        read = [args[1:] if name in _OVERWRITES else args]
        read += [value for key, value in kwargs.items() if key != "out"]
        # An operator in place destroys the evidence.
        inputs = self._origins_in(read) if func._schema.is_mutable else None
        result = func(*args, **kwargs)
        for _, tensor in named_tensors(result):
            worst = worst_in(tensor)
            if worst == Worst.FINITE:
                continue
            inputs = self._origins_in(read) if inputs is None else inputs
            born_here = partial(self._born_in, func, read, tensor, worst)
            self._origins.set(tensor, blame(name, worst, inputs, born_here))
        return result

    def _origins_in(self, inputs: object) -> list[Origin]:
        origins = (self._origin_of(tensor) for _, tensor in named_tensors(inputs))
        # What the forward pass threw away, or kept as a mask, is not why a gradient is spoilt.
        backward = self._in_backward()
        return [
            each
            for each in origins
            if each and not (backward and each.finding.direction == "forward")
        ]

    def _origin_of(self, tensor: Tensor, source: str = "") -> Origin | None:
        worst = worst_in(tensor)
        if worst == Worst.FINITE:
            return None
        known = self._origins.get(tensor)
        if known is not None:
            return known
        module = self._modules[-1] if self._modules else None
        source = source or self._holder_of(tensor)
        return Origin(_finding("forward", module, None, source, tensor, worst), worst)

    def _born_in(self, func: Any, inputs: list[Any], tensor: Tensor, worst: Worst) -> Origin:
        if self._in_backward():
            node = _running_node()
            after = bisect_right(self._first_nodes, node._sequence_nr())
            module, line = self._places[after - 1] if after else (None, "")
            finding = _finding("backward", module, node.name(), None, tensor, worst)
            return Origin(replace(finding, line=line), worst)
        module = self._modules[-1] if self._modules else None
        operator = f"{func.namespace}::{func.overloadpacket.__name__}"
        finding = _finding("forward", module, operator, None, tensor, worst)
        spelt_out = any(
            isinstance(each, float) and math.isinf(each) for each in [*inputs[0], *inputs[1:]]
        )
        return Origin(replace(finding, line=_calling_line()), worst, spelt_out)

    def _check(
        self, value: object, name: str, masks_pass: bool = False, with_paths: bool = True
    ) -> None:
        with self._pause():
            for path, tensor in named_tensors(value, name):
                origin = self._origin_of(tensor)
                if origin is None:
                    continue
                if masks_pass and origin.may_be_mask and worst_in(tensor) == Worst.MINUS_INFINITY:
                    continue
                self._found(replace(origin.finding, reaches=path if with_paths else name))

    def _check_gradient(self, leaf: Tensor, args: object) -> None:
        for _, tensor in named_tensors(args):
            origin = self._origins.get(tensor)
            if self._bad_gradient is None and origin and worst_in(tensor) != Worst.FINITE:
                holder = self._holder_of(leaf).removeprefix("parameter ")
                self._bad_gradient = replace(origin.finding, reaches=f"the gradient of {holder}")

    def _holder_of(self, tensor: Tensor) -> str:
        held: list[tuple[str, Tensor | None]] = [
            (f"parameter {name}", each) for name, each in named_parameters(self._model)
        ]
        held += [
            (f"buffer {name}", module._buffers[key])
            for name, module, key in named_buffers(self._model)
        ]
        storage = storage_of(tensor)
        names = (name for name, each in held if each is not None and storage_of(each) is storage)
        return next(names, "a tensor from outside the model")

    def _in_backward(self) -> bool:
        # Activation checkpointing runs modules again inside the backward pass.
        return _running_node() is not None and not self._modules

    def _note_new_node(self) -> None:
        newest = _next_node() - 1
        if newest != self._noted_node:
            self._noted_node = newest
            self._mark_place(newest, _calling_line())

    def _mark_place(self, first_node: int, line: str) -> None:
        if first_node >= (self._first_nodes or [0])[-1]:
            self._first_nodes.append(first_node)
            self._places.append((self._modules[-1] if self._modules else None, line))

    @contextmanager
    def _pause(self) -> Iterator[None]:
        paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = paused


class _Operators(TorchDispatchMode):
    # Such as flex_attention. The probe lets them run, and does not look into them.
    supports_higher_order_operators = True

    def __init__(self, probe: _Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._probe = probe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, "to_local") for each in types):
            # A DTensor then runs the operator on its local part, which comes here again.
            return NotImplemented
        if self._probe.paused or not hasattr(func, "overloadpacket"):
            return func(*args, **(kwargs or {}))
        return self._probe.run_operator(func, args, kwargs or {})


class _BackwardCalls(TorchFunctionMode):
    def __init__(self, probe: _Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD_CALLS and _running_node() is None:
            return self._probe.run_backward(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _finding(
    direction: Any,
    module: str | None,
    operator: str | None,
    source: str | None,
    tensor: Tensor,
    worst: Worst,
) -> Finding:
    value: Any = "NaN" if worst == Worst.NAN else "infinity"
    indices = first_indices(tensor, worst)
    return Finding(direction, module, operator, source, value, tuple(tensor.shape), indices)


def _running_node() -> Any:
    return torch._C._current_autograd_node()


def _next_node() -> int:
    number: int = torch._C._autograd._get_sequence_nr()
    return number


def _calling_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
