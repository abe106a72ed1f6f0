"""What a healthy step waits for on one rank. test_device_ranks.py has the same for several."""

import csv
import weakref

import pytest
import torch
from device_toy import DEVICE, Job, cost_of_steps, counting, new_model
from torch.utils._python_dispatch import TorchDispatchMode

import spikeguard
from spikeguard._torch.group_scan import GroupScan

HIDDEN = {"waits": 1, "ahead": 1}


def test_the_count_sees_a_wait():
    cost = cost_of_steps(Job(), before_step=lambda guard, batch: batch[0].sum().item())
    assert cost == {"waits": 2, "ahead": 1}


@pytest.mark.parametrize(
    "options",
    [{}, {"max_grad_norm": 0.01}, {"recover": True}, {"watch": True}, {"gradients_in_place": True}],
    ids=str,
)
@pytest.mark.parametrize("call", ["step", "run"])
def test_a_fused_step_hides_its_one_wait(call, options, tmp_path):
    assert cost_of_steps(Job(call=call), directory=tmp_path, **options) == HIDDEN


def test_a_step_of_the_callers_own_has_one_wait(tmp_path):
    assert cost_of_steps(Job(call="check"), directory=tmp_path, max_grad_norm=0.01) == {"waits": 1}


def test_a_scaler_adds_none():
    assert cost_of_steps(Job(half=True), max_grad_norm=0.01) == HIDDEN


def test_a_rate_in_a_tensor_adds_none(tmp_path):
    def optimizer_of(parameters):
        return torch.optim.AdamW(parameters, torch.tensor(0.01, device=DEVICE), fused=True)

    job = Job(optimizer_of=optimizer_of, call="run")
    assert cost_of_steps(job, directory=tmp_path, recover=True) == HIDDEN
    rows = list(csv.DictReader((tmp_path / "metrics.csv").open()))
    assert float(rows[20]["lr"]) == pytest.approx(0.01 * 0.99**20)


def test_nor_does_a_weight_or_a_logged_tensor_on_the_host():
    def before_step(guard, batch):
        guard.log({"plain": torch.ones(())})
        guard.observe(batch[0].abs().mean(), weight=torch.tensor(3))

    assert cost_of_steps(Job(), before_step=before_step) == HIDDEN


def test_logged_tensors_signals_and_counts_as_weights_add_none(tmp_path):
    def before_step(guard, batch):
        count = batch[0].gt(-100).sum()
        guard.log({"count": count, "half": count.half() / 4, "plain": 3})
        guard.observe(weight=count, signals={"size": batch[0].abs().mean()})

    options = {"directory": tmp_path, "signals": {"size": {}}}
    assert cost_of_steps(Job(), before_step=before_step, **options) == HIDDEN
    row = list(csv.DictReader((tmp_path / "metrics.csv").open()))[20]
    assert [float(row[name]) for name in ("count", "half", "plain")] == [512, 128, 3]
    assert float(row["size"]) == pytest.approx(0.8, abs=0.1)


def test_no_row_is_written_between_a_check_and_the_callers_step(tmp_path):
    job = Job().prepare()
    with job.new_guard(directory=tmp_path) as guard:
        for number, batch in enumerate(job.data[:4]):
            guard.observe(job.backward(batch))
            assert guard.check().applied
            file = tmp_path / "metrics.csv"
            assert len(file.read_text().splitlines()[1:] if file.exists() else []) == number
            job.optimizer.zero_grad()
    assert len(file.read_text().splitlines()[1:]) == 4


def test_a_check_holds_on_to_no_gradient():
    job = Job().prepare()
    guard = job.new_guard()
    guard.observe(job.backward(job.data[0]))
    gradient = weakref.ref(job.model[0].weight.grad)
    assert guard.check().applied
    job.optimizer.zero_grad()
    assert gradient() is None


def test_a_guard_that_is_off_reads_no_gradient(monkeypatch):
    job, read = Job().prepare(), []
    start = GroupScan.start
    monkeypatch.setattr(
        GroupScan,
        "start",
        lambda self, listed, groups, fetched: (
            read.extend(groups) or start(self, listed, groups, fetched)
        ),
    )
    assert job.new_guard(enabled=False).step(job.backward(job.data[0])).applied
    assert not read


class Operators(TorchDispatchMode):
    """Notes each operator, and the bytes of the largest tensor that any has made."""

    def __init__(self):
        super().__init__()
        self.names, self.most_bytes = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.most_bytes = max(self.most_bytes, result.nbytes)
        if func is torch.ops.aten.linalg_vector_norm.default and not args[0].is_cuda:
            # It converts all of its input first.
            kind = kwargs.get("dtype") or args[0].dtype
            converted = args[0].numel() * kind.itemsize if kind != args[0].dtype else 0
            self.most_bytes = max(self.most_bytes, converted)
        return result


def test_buffers_are_saved_in_one_call_for_each_type():
    model = torch.nn.Sequential(*(new_model() for _ in range(5)))
    batches = spikeguard.Guard(model, torch.optim.SGD(model.parameters())).batches(range(3))
    with Operators() as seen:
        next(batches)
    assert [name for name in seen.names if "copy" in name or "clone" in name] == [
        "_foreach_copy_"
    ] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
def test_neither_the_slow_path_nor_a_monitor_copies_a_tensor(dtype, size):
    whole = torch.randn(2048, 4096, device=DEVICE).mul_(size).to(dtype)
    with_gaps, model = whole[:, ::2], torch.nn.Identity()
    with Operators() as seen, spikeguard.Monitor(model, warn_above=1e30) as monitor:
        result = spikeguard.scan(with_gaps)
        model(whole)
    assert seen.most_bytes <= 2**21
    assert result.norm == pytest.approx(with_gaps.double().norm().item(), rel=1e-6, abs=0)
    report = monitor.report()
    exact = whole.double().norm(dim=1).mean().item()
    assert report["act/model"] == pytest.approx(exact, rel=1e-6, abs=0)
    assert report["act_max"] == whole.abs().max().item()


def test_the_slow_path_is_told_once(caplog):
    spikeguard._scan._tell_of_slow_path.cache_clear()
    with counting() as counts:
        for _ in range(3):
            spikeguard.scan(torch.ones(64, 64, device=DEVICE)[:, ::2])
    assert counts["waits"] == 6
    assert caplog.text.count("are scanned by ordinary operators, which is slower") == 1
