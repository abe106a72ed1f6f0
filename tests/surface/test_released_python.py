"""Every line of released_python.txt still holds, and every released option is still taken."""

import dataclasses
import importlib
import inspect
import json
import math
import pkgutil
from inspect import Parameter
from pathlib import Path

import pytest
import torch
import transformers

import spikeguard

HERE = Path(__file__).parent
LINES = (HERE / "released_python.txt").read_text().splitlines()
OPTIONS = json.loads((HERE / "released_options.json").read_text())
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def released(kind):
    """Runs a test on the name and the details of each line of this kind."""
    lines = [line.split(" ", 2)[1:] for line in LINES if line.startswith(kind + " ")]
    assert lines
    return pytest.mark.parametrize(("name", "details"), lines, ids=[name for name, _ in lines])


def find(name):
    return pkgutil.resolve_name(f"builtins.{name}" if name[0].isupper() else name)


def new_guard(**options):
    model = torch.nn.Linear(2, 1)
    return spikeguard.Guard(model, torch.optim.SGD(model.parameters()), **options)


def new_trainer(folder, **options):
    class Guarded(spikeguard.transformers.GuardMixin, transformers.Trainer):
        pass

    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to="none")
    return Guarded(model=torch.nn.Linear(2, 1), args=arguments, guard=options)


def raised_by(kind, action):
    with pytest.raises(kind) as raised:
        action()
    return raised.value


def find_nan():
    model = torch.nn.Linear(2, 1)
    with spikeguard.detect_anomaly(model):
        model(torch.full((2,), math.nan))


def instance_of(name, folder):
    kind, model = find(name), torch.nn.Linear(2, 1)
    return {
        "spikeguard.AnomalyError": lambda: raised_by(kind, find_nan),
        "spikeguard.TrainingSpikeException": lambda: raised_by(
            kind, lambda: new_guard(on_spike="raise").step(math.nan)
        ),
        "spikeguard.Guard": new_guard,
        "spikeguard.Monitor": lambda: kind(model),
        "spikeguard.detect_anomaly": lambda: kind(model),
        "spikeguard.lightning.TrainingSpikeException": lambda: kind(3),
        "spikeguard.transformers.GuardMixin": lambda: new_trainer(folder),
    }.get(name, kind)()


def assert_holds(found, wanted):
    for key, value in wanted.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found[key] == value, key


@released("exports")
def test_a_module_exports_its_names(name, details):
    module = importlib.import_module(name)
    assert set(details.split()) - set(module.__all__) == set()
    assert [each for each in details.split() if not hasattr(module, each)] == []


@released("has")
def test_a_name_has_its_members(name, details):
    assert [each for each in details.split() if not hasattr(find(name), each)] == []


@released("attributes")
def test_an_instance_has_its_attributes(name, details, tmp_path):
    instance = instance_of(name, tmp_path)
    assert [each for each in details.split() if not hasattr(instance, each)] == []
    assert [each for each in details.split() if inspect.ismethod(getattr(instance, each))] == []


@released("bases")
def test_a_class_keeps_its_bases(name, details):
    assert [base for base in details.split() if not issubclass(find(name), find(base))] == []


@released("dataclass")
def test_a_dataclass_begins_with_its_fields(name, details):
    wanted = details.split()
    assert [field.name for field in dataclasses.fields(find(name))][: len(wanted)] == wanted


@released("tuple")
def test_a_named_tuple_unpacks_into_its_fields(name, details):
    assert issubclass(find(name), tuple)
    assert list(find(name)._fields) == details.split()


@released("call")
def test_every_released_call_still_binds(name, details):
    old = inspect.signature(eval(f"lambda {details[1:-1]}: None")).parameters
    new = inspect.signature(find(name)).parameters
    kinds = {each.kind for each in new.values()}
    for place, was in enumerate(old.values()):
        if was.kind in VARIADIC:
            assert was.kind in kinds, was
            continue
        now = list(new.values())[place] if was.kind in POSITIONAL else new[was.name]
        assert now.kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD), was
        assert now.name == was.name or was.kind is Parameter.POSITIONAL_ONLY, was
        assert was.default is Parameter.empty or now.default == was.default, was

    count = sum(each.kind in POSITIONAL for each in old.values())
    takes_the_rest = any(each.kind is Parameter.VAR_POSITIONAL for each in old.values())
    for added in list(new.values())[count:]:
        assert not (takes_the_rest and added.kind in POSITIONAL), added
        assert added.name in old or added.kind in VARIADIC or added.default is not added.empty


def test_a_guard_takes_every_option_and_writes_it_down(tmp_path):
    spikeguard.exclude(tmp_path / "old.jsonl", 0)
    run = {"directory": tmp_path / "run", "excluded": tmp_path / "old.jsonl", **OPTIONS["run"]}
    with new_guard(**run, **OPTIONS["guard"]) as guard:
        assert guard.step(1.0).excluded
    assert_holds(json.loads((tmp_path / "run/options.json").read_text()), OPTIONS["guard"])
    assert list((tmp_path / "run/tensorboard").iterdir()) != []

    with new_guard(directory=tmp_path / "next", config=tmp_path / "run/options.json"):
        assert_holds(json.loads((tmp_path / "next/options.json").read_text()), OPTIONS["guard"])


@pytest.mark.parametrize("taker", ["Guard", "GuardCallback", "GuardMixin", "replay", "tune"])
def test_every_option_and_choice_is_taken_and_no_other(taker, tmp_path):
    values = [2 + index**2 % 11 / 100 for index in range(60)]
    log = {"loss": values, "grad_norm": values, "accuracy": values}
    take = {
        "Guard": lambda **options: new_guard(checkpoint_every=9, **options).close(),
        "GuardCallback": spikeguard.lightning.GuardCallback,
        "GuardMixin": lambda **options: new_trainer(tmp_path, **options),
        "replay": lambda **options: spikeguard.replay(log, **options),
        "tune": lambda **options: spikeguard.tune(log, **options),
    }[taker]
    run = {"config": None}
    if taker.startswith("Guard"):
        run |= {"directory": tmp_path, "excluded": None, **OPTIONS["run"]}
    take(**run, **OPTIONS["guard"])
    for path, choices in OPTIONS["choices"].items():
        *signal, key = path.split(".")
        for choice in choices:
            # Lightning's rule has no threshold to tune.
            if (taker, choice) != ("tune", "lightning"):
                take(**run, **({signal[0]: {key: choice}} if signal else {key: choice}))
    with pytest.raises(spikeguard.InputError):
        take(**run, no_such_option=1)


def test_a_guard_takes_the_options_of_recover_and_watch():
    events = []
    recovery = {"budget": 2.5, "max_attempts": 3, "signal": "reward"}
    new_guard(recover=True, recovery=recovery, signals={"reward": {"mode": "max"}}).close()
    assert new_guard(watch=True, on_event=events.append).step(math.nan).applied
    assert [event.kind for event in events] == ["non_finite"]


def test_a_detector_takes_every_option():
    options = {key: value for key, value in OPTIONS["guard"]["loss"].items() if key[:3] != "on_"}
    assert spikeguard.Detector(**options).judge(math.nan).event is None
    assert spikeguard.Detector().judge(math.nan).event == "non_finite"


@pytest.mark.parametrize("gradients", ["local", "replicated", "sharded"])
def test_a_guard_takes_every_placement(gradients):
    assert new_guard(gradients=gradients, communicator="single", deadline=None).step(1.0).applied
