"""The scan of a model's state, on the tensors and optimizers that only PyTorch has."""

import math

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from toy import LENIENT, excluded_in, loss_of, new_data, new_model

import spikeguard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH = new_data()[:16]


class Tagged(torch.Tensor):
    pass


class Wrapper:
    """An optimizer with no `state` of its own."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.step, self.zero_grad = inner.step, inner.zero_grad


def step(guard, model, fault=None):
    loss = loss_of(model, BATCH, fault)
    loss.backward()
    return guard.step(loss)


def after_one_step(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    guard = spikeguard.Guard(model, optimizer, **LENIENT | options)
    assert step(guard, model).applied
    return guard


def blamed_tensor(guard, model):
    with pytest.raises(spikeguard.TrainingSpikeException) as caught:
        step(guard, model, "nan-loss")
    (event,) = caught.value.verdict.events
    assert event.signal == "weights"
    return event.parameters


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        torch.Tensor.cfloat,
        lambda values: values.to(torch.float8_e5m2),
        lambda values: values[:, 0],
        lambda values: values.as_subclass(Tagged),
        lambda values: TwoTensor(values, values.clone()),
        lambda values: torch.nested.nested_tensor(list(values)),
    ],
)
def test_any_layout_is_read(convert):
    model = new_model()
    guard = after_one_step(model)
    model.register_buffer("odd", convert(torch.tensor([[-math.inf, 0], [0, 1]])))
    assert step(guard, model, "nan-loss").action == "skip"
    model.odd = convert(torch.tensor([[-math.inf, 0], [math.nan, 1]]))
    assert blamed_tensor(guard, model) == "buffer odd"


def test_tensors_without_values_to_read_are_passed_over():
    model = new_model()
    for name, tensor in {
        "meta": torch.empty(2, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
        "lazy": nn.UninitializedBuffer(),
        "absent": None,
    }.items():
        model.register_buffer(name, tensor)
    model.freed = nn.Parameter(torch.ones(2), requires_grad=False)
    model.freed.untyped_storage().resize_(0)
    guard = after_one_step(model, torch.optim.Adam(model[0].parameters()))
    assert step(guard, model, "nan-loss").action == "skip"


def test_the_state_inside_a_wrapper_and_of_a_parameter_outside_the_model_is_scanned():
    model, outside = new_model(), nn.Parameter(torch.ones(1))
    outside.grad = torch.ones(1)
    inner = torch.optim.Adam([*model.parameters(), outside])
    guard = after_one_step(model, Wrapper(inner))
    inner.state[outside]["exp_avg"].fill_(-math.inf)
    assert (
        blamed_tensor(guard, model) == "exp_avg of parameter 0 outside the model in the optimizer"
    )
    outside.detach().fill_(-math.inf)
    assert blamed_tensor(guard, model) == "parameter 0 outside the model"


def test_observers_and_a_mask_that_is_built_later_block_no_checkpoint(tmp_path, caplog):
    model = new_model()
    model[0].observer = torch.ao.quantization.MinMaxObserver()
    model.register_buffer("mask", torch.empty(0), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    for epochs in (1, 2):
        with spikeguard.Guard(
            model, optimizer, directory=tmp_path, checkpoint_every=2, **LENIENT
        ) as guard:
            for _ in guard.epochs(epochs):
                for index in guard.batches(range(6)):
                    model.mask = torch.full((4, 4), -math.inf).triu(1)
                    step(guard, model, "nan-loss" if index == 3 else None)
    assert excluded_in(tmp_path) == [3, 9]
    assert "no checkpoint" not in caplog.text


def test_a_state_of_ones_own_that_holds_a_nan_is_found_at_the_first_check():
    saved = after_one_step(new_model()).state_dict()
    model = new_model()
    guard = spikeguard.Guard(model, torch.optim.Adam(model.parameters()), **LENIENT)
    model[1].running_var.fill_(math.nan)
    guard.load_state_dict(saved)
    with pytest.raises(spikeguard.TrainingSpikeException, match=r"buffer 1\.running_var"):
        step(guard, model)


def test_closing_raises_if_the_loop_was_left_after_a_refused_checkpoint(tmp_path):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    guard = spikeguard.Guard(model, optimizer, directory=tmp_path, checkpoint_every=2)
    for index in guard.batches(range(5)):
        if index == 2:
            break
        step(guard, model)
        model[1].running_var.fill_(math.nan)
    with pytest.raises(spikeguard.TrainingSpikeException, match=r"buffer 1\.running_var"):
        guard.close()
    guard.close()
