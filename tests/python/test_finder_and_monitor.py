import csv
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy import assert_same

import spikeguard


class Apply(nn.Module):
    """A module without parameters."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.linear, self.relu, self.step = nn.Linear(3, 3), nn.ReLU(inplace=True), Apply(function)

    def forward(self, x):
        y = self.step(self.relu(self.linear(x)))
        y = y + 0
        y += x
        return y


def model_with(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), Residual(function), nn.Dropout(0.1), nn.Linear(3, 1))


def finding_of(model, inputs=None, loss=torch.sum):
    inputs = torch.linspace(-1, 1, 12).view(4, 3) if inputs is None else inputs
    with spikeguard.detect_anomaly(model, stop=False) as probe:
        loss(model(inputs)).backward()
    return probe.finding


def summary(finding):
    return finding.direction, finding.module, finding.operator, finding.value


class InfiniteGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient + math.inf


def attention(mask, fill):
    return lambda x: fill(x @ x.T, mask).softmax(-1) @ x


CAUSAL = torch.ones(4, 4).triu(1).bool()
ADDITIVE = torch.zeros(4, 4).masked_fill(CAUSAL, -math.inf)
MASKINGS = [
    lambda scores, mask: scores.masked_fill(mask, -math.inf),
    lambda scores, mask: torch.where(mask, -math.inf, scores),
    lambda scores, mask: scores + (~mask).float().log(),
]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x - 9).log(), ("forward", "1.step", "aten::log", "NaN")),
        (lambda x: (x + 99).exp(), ("forward", "1.step", "aten::exp", "infinity")),
        (lambda x: (x - 9).log_(), ("forward", "1.step", "aten::log_", "NaN")),
        (
            lambda x: torch.where(x > 9, (x - 9).sqrt(), x),
            ("backward", "1.step", "SqrtBackward0", "NaN"),
        ),
        (InfiniteGradient.apply, ("backward", "1.step", "InfiniteGradientBackward", "infinity")),
    ],
)
def test_names_the_operator_the_module_and_the_direction(function, expected):
    assert summary(finding_of(model_with(function))) == expected


def test_raises_with_the_line_the_shape_and_the_first_places():
    model = model_with(lambda x: (x - torch.tensor([-1, 9, -1])).log())
    with pytest.raises(spikeguard.AnomalyError) as caught, spikeguard.detect_anomaly(model):
        model(torch.ones(4, 3))
    finding = caught.value.finding
    assert (finding.shape, finding.indices) == ((4, 3), [(0, 1), (1, 1), (2, 1)])
    assert finding.line.startswith(__file__)
    assert "aten::log in module 1.step" in str(caught.value)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert model(torch.ones(4, 3)).isnan().any()


def test_a_backward_finding_has_the_line_of_its_forward_operator():
    def function(x):
        return (x * 0).sqrt()

    finding = finding_of(model_with(function))
    assert finding.line == f"{__file__}:{function.__code__.co_firstlineno + 1}"
    assert finding.reaches.startswith("the gradient of 1.linear.")


def test_an_overflow_under_autocast_is_blamed_on_the_cast():
    model = model_with(lambda x: x.float() + 1e5)
    with torch.autocast("cpu", torch.float16):
        assert summary(finding_of(model)) == ("forward", "3", "aten::_to_copy", "infinity")


def test_blames_the_input_and_names_nested_keys():
    model = Apply(lambda batch: {"aux": [batch["a"], batch["b"][1] * 2]})
    batch = {"a": torch.ones(2), "b": (torch.ones(2), torch.tensor([1, math.nan]))}
    with spikeguard.detect_anomaly(model, stop=False) as probe:
        model(batch)
    assert (probe.finding.operator, probe.finding.source) == (None, "input['b'][1]")
    assert probe.finding.reaches == "output['aux'][1]"


def test_blames_a_parameter_and_a_loss_outside_the_model():
    model = model_with(lambda x: x)
    finding = finding_of(model, loss=lambda y: (y - 99).log().sum())
    assert (finding.module, finding.operator, finding.reaches) == (None, "aten::log", "the loss")
    model[1].linear.weight.data[0, 0] = math.nan
    assert finding_of(model).source == "parameter 1.linear.weight"


@pytest.mark.parametrize("fill", MASKINGS)
def test_a_mask_is_not_blamed_until_a_row_is_fully_masked(fill):
    assert finding_of(model_with(attention(CAUSAL, fill))) is None
    finding = finding_of(model_with(attention(CAUSAL | (torch.arange(4) == 0), fill)))
    assert summary(finding) == ("forward", "1.step", "aten::_softmax", "NaN")


def test_masks_and_values_that_the_model_throws_away_are_silent():
    assert finding_of(model_with(lambda x: (x @ x.T + ADDITIVE).softmax(-1) @ x)) is None
    assert finding_of(model_with(lambda x: x + (x.detach() - 9).log().nan_to_num())) is None
    masked = nn.Sequential(nn.Linear(3, 4), Apply(lambda x: x.masked_fill(CAUSAL, -math.inf)))
    assert finding_of(masked, loss=lambda y: y.logsumexp(-1).sum()) is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_sees_through_activation_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    model = Checkpointed(nn.Linear(3, 3), Residual(lambda x: (x * 0).sqrt()))
    assert summary(finding_of(model))[:3] == ("backward", "1.step", "SqrtBackward0")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_fault_in_each_module_of_a_transformer_is_placed(direction):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for name in ("linear1", "dropout", "linear2", "norm1", "norm2", "dropout1"):
        module = model.get_submodule(name)
        spoil = InfiniteGradient.apply if direction == "backward" else lambda y: y * 1e38 * 1e38
        module.forward = lambda x, run=module.forward, spoil=spoil: spoil(run(x))
        finding = finding_of(model, torch.randn(2, 5, 8), lambda y: (y * torch.rand(8)).sum())
        assert (finding.direction, finding.module) == (direction, name)
        del module.forward


@pytest.mark.parametrize("watcher", [spikeguard.detect_anomaly, spikeguard.Monitor])
@pytest.mark.parametrize(
    "build", [lambda: Residual(), lambda: nn.TransformerEncoderLayer(3, 1, 8, batch_first=True)]
)
def test_watching_changes_no_gradient_and_no_random_number(watcher, build):
    def gradients(watch):
        torch.manual_seed(0)
        model = build()
        with watch(model):
            (model(torch.randn(2, 4, 3)) * torch.rand(3)).sum().backward()
        return [each.grad for each in model.parameters()], torch.get_rng_state()

    assert_same(gradients(watcher), gradients(lambda _: torch.enable_grad()))


def test_monitor_measures_both_directions(caplog):
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 1, bias=False), nn.BatchNorm1d(1))
    model[0].weight.data = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    model[1].weight.data = torch.tensor([[0.0, 500.0]])
    with spikeguard.Monitor(model, buffers=True) as monitor:
        (model[1](model[0](torch.tensor([0, 1]))) * 3).sum().backward()
    values = monitor.report()
    assert (values["act/1"], values["act_grad/1"], values["act_grad/0"]) == (3, 3, 1500)
    assert (values["norm/0.weight"], values["norm/2.running_var"]) == (3, 1)
    assert values["grad/1.weight"] == pytest.approx(3 * math.hypot(3, 5))
    assert (values["act_max"], monitor.largest) == (2000, (2000, "1"))
    assert "2000 in 1 is above" in caplog.text
    assert not {"act/0", "grad/2.weight", "norm/2.num_batches_tracked"} & values.keys()


def test_monitor_names_nested_inputs_and_feeds_the_log_and_a_detector(tmp_path):
    model = nn.Sequential(Apply(lambda batch: batch["x"][0]), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    guard = spikeguard.Guard(model, optimizer, directory=tmp_path, signals={"act_max": {}})
    for size in [5.0] * 20 + [500.0]:
        with spikeguard.Monitor(model) as monitor:
            model({"x": [torch.tensor([[size]]), None]})
        values = monitor.report()
        guard.log(values)
        verdict = guard.step(1.0, signals={"act_max": values["act_max"]})
    assert [event.signal for event in verdict.events] == ["act_max"]
    with (tmp_path / "metrics.csv").open() as log:
        assert float(list(csv.DictReader(log))[-1]["act/0['x'][0]"]) == 500


def test_a_modules_name_cannot_steer_the_terminal(caplog):
    name = "a\x1b[2J\u202e\0"
    model = nn.Sequential()
    model.add_module(name, Apply(torch.log))
    with pytest.raises(spikeguard.AnomalyError) as raised, spikeguard.detect_anomaly(model):
        model(-torch.ones(2))
    assert raised.value.finding.module == name
    monitor = spikeguard.Monitor(model, warn_above=1)
    with monitor:
        model(torch.full((2,), 1e-9))
    monitor.report()
    for text in (str(raised.value), caplog.messages[-1]):
        assert r"a\x1b[2J\xe2\x80\xae\x00" in text
