"""Measures activations, parameters and gradients of an unchanged model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._errors import InputError, report
from .._scan import TensorList
from .compiled import compiled_with_dropout
from .modules import named_buffers, named_inputs, named_modules, named_parameters, watch_modules
from .tensors import has_safe_squares, local_part, named_tensors, pieces_of, row_norms, widest_type

if TYPE_CHECKING:
    from typing_extensions import Self


class Monitor:
    """Measures the passes that run in a `with` block. Outside one, it costs nothing.

    It changes no result and draws no random number. All figures are this rank's. `buffers` adds the
    norms of buffers. An activation above `warn_above` gives a warning that names the module.

    Compiled code runs eagerly meanwhile, so that its modules can be seen. That would change the
    masks of dropout, so a model with dropout stays compiled, and is measured around those parts.
    """

    def __init__(
        self, model: nn.Module, *, buffers: bool = False, warn_above: float = 1000
    ) -> None:
        if not warn_above > 0:
            raise InputError(f"warn_above is {warn_above}, but must be above 0")
        self._model, self._buffers, self._warn_above = model, buffers, warn_above
        self.largest: tuple[float, str] | None = None
        """The largest `act_max` of all reports, and the module that it entered or left."""
        self._names: dict[nn.Module, str] = {}
        # By name: the sum of the tokens' norms, still on its device, and the count of tokens.
        self._norms: dict[str, tuple[Tensor, int]] = {}
        # By module, and "input" or "output", in the order in which they ran.
        self._peaks: dict[tuple[str, str], float] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._undo.close()
        self._norms, self._peaks = {}, {}
        unseen = compiled_with_dropout(self._model)
        named = named_modules(self._model).items()
        self._names = {each: name or "model" for each, name in named if each not in unseen}
        watch_modules(self._undo, self._names, self._before, self._after, runs_eagerly=not unseen)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def report(self) -> dict[str, float]:
        """The figures of the last block, and of the parameters and gradients as they are now.

        `act/<module>` is the mean over tokens of the L2 norm of the module's input along its last
        dimension, `act_grad/<module>` the same for the gradient of its output, and
        `norm/<parameter>` for a parameter. `grad/<parameter>` is the norm of the whole gradient,
        and `act_max` the largest finite absolute value that entered or left a module.
        """
        parameters = dict(named_parameters(self._model))
        held: dict[str, Tensor | None] = dict(parameters)
        if self._buffers:
            held |= {name: module._buffers[key] for name, module, key in named_buffers(self._model)}
        norms = dict(self._norms)
        for name, tensor in held.items():
            if tensor is not None and _is_measurable(tensor):
                norms[f"norm/{name}"] = _token_norms(tensor)
        values = {name: float(total) / count for name, (total, count) in norms.items()}

        for name, parameter in parameters.items():
            if parameter.grad is not None:
                result = TensorList([parameter.grad]).scan()
                values[f"grad/{name}"] = math.nan if result.non_finite else result.norm
        if self._peaks:
            values["act_max"] = self._find_peak()
        return values

    def _find_peak(self) -> float:
        # Of equal values, the first is where it was made.
        place = max(self._peaks, key=self._peaks.__getitem__)
        peak, module = self._peaks[place], place[0]
        if self.largest is None or peak > self.largest[0]:
            self.largest = peak, module
        if peak > self._warn_above:
            report(
                f"an activation of {peak:g} in {module} is above warn_above, {self._warn_above:g}"
            )
        return peak

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if _is_wrapper(module, self._names) or _is_recomputing():
            return
        name = self._names[module]
        for path, tensor in named_inputs(args, kwargs):
            self._add(f"act/{name}{path}", tensor)
            self._add_peak((name, "input"), tensor)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if _is_wrapper(module, self._names) or _is_recomputing():
            return
        name = self._names[module]
        for path, tensor in named_tensors(output):
            self._add_peak((name, "output"), tensor)
            if tensor.requires_grad:
                hook = tensor.register_hook(partial(self._add, f"act_grad/{name}{path}"))
                self._undo.enter_context(hook)

    def _add(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and _is_measurable(tensor):
            total, count = _token_norms(tensor)
            earlier_total, earlier_count = self._norms.get(name, (0, 0))
            self._norms[name] = total + earlier_total, count + earlier_count

    def _add_peak(self, place: tuple[str, str], tensor: Tensor) -> None:
        if _is_measurable(tensor):
            peak = _finite_peak(local_part(tensor).detach())
            self._peaks[place] = max(peak, self._peaks.get(place, 0.0))


def _is_wrapper(module: nn.Module, names: dict[nn.Module, str]) -> bool:
    return any(names.get(child) == names[module] for child in module.children())


def _is_recomputing() -> bool:
    return torch._C._current_autograd_node() is not None


def _is_measurable(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    is_real = tensor.is_floating_point() and tensor.element_size() > 1
    return is_plain and is_real and local_part(tensor).numel() > 0


def _peak(values: Tensor) -> float:
    """NaN if any element is."""
    return float(torch.linalg.vector_norm(values, math.inf))


def _finite_peak(values: Tensor) -> float:
    # A type's most negative value stands for -inf in the masks of many models.
    mask = torch.finfo(values.dtype).max
    if (peak := _peak(values)) < mask:
        return peak
    sizes = (each.abs() for each in pieces_of(values))
    return float(torch.stack([each.where(each < mask, 0).max() for each in sizes]).max())


def _token_norms(tensor: Tensor) -> tuple[Tensor, int]:
    values = torch.atleast_1d(local_part(tensor).detach())
    peak, count = _peak(values), values.numel() // values.size(-1)
    if peak == 0 or not math.isfinite(peak) or has_safe_squares(values, peak):
        return row_norms(values).sum(), count
    return torch.stack(
        [row_norms(each.to(widest_type(each))).sum() for each in _rows(values)]
    ).sum(), count


def _rows(values: Tensor) -> Iterator[Tensor]:
    """Views of whole rows, which are small enough to be copied."""
    if values.dim() == 1 or next(pieces_of(values)) is values:
        yield values
        return
    for half in values.chunk(2) if len(values) > 1 else values:
        yield from _rows(half)
