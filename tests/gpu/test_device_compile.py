"""The guard beside torch.compile and CUDA graphs."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from device_toy import DEVICE, Job, counting, new_model
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention
from toy import assert_same, refused

import spikeguard

LAYER_NORM = {"norm": nn.LayerNorm}


def compiled(model):
    return torch.compile(model, fullgraph=True)


class TestCompile:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()
        counters.clear()

    def test_the_guard_breaks_no_graph_and_causes_no_recompile(self):
        options = {"wrap": compiled, "model_options": LAYER_NORM}
        expected = Job(**options).train_unguarded(without=[20, 30]).state()
        with torch.compiler.set_stance("fail_on_recompile"):
            job = Job({20: "nan-loss", 30: "spike"}, call="run", **options).train()
        assert_same(job.state(), expected)
        assert job.verdicts[20].events[0].origin
        assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})

    @pytest.mark.parametrize("is_transient", [False, True])
    def test_a_retry_runs_the_compiled_code_with_the_same_masks(self, is_transient):
        job = Job(wrap=compiled, model_options=LAYER_NORM).prepare()
        # The guard is not told that anything is compiled.
        guard, losses = spikeguard.Guard(job.inner, job.optimizer), []

        def run_batch():
            losses.append(job.losses_of(job.data[0]).mean())
            # Only the first attempt's masks make this fault.
            is_hit = len(losses) == 1 if is_transient else losses[-1] == losses[0]
            loss = losses[-1] * (math.nan if is_hit else 1)
            loss.backward()
            return loss

        verdict = guard.step(run_batch)
        assert losses[-1] == losses[0] != losses[1]
        assert verdict.applied == verdict.events[0].transient == is_transient

    def test_a_retry_survives_an_eager_pass_that_fails(self):
        job = Job(wrap=compiled, model_options=LAYER_NORM).prepare()
        calls = []

        def run_batch():
            calls.append(job.backward(job.data[0]))
            if len(calls) == 2:
                raise torch.OutOfMemoryError("the eager pass keeps more")
            return calls[-1] * math.nan

        assert not job.new_guard().step(run_batch).applied
        assert len(calls) == 3

    @pytest.mark.filterwarnings("ignore:flex_attention called without")
    def test_a_retry_can_hold_flex_attention(self):
        model = nn.Linear(16, 1, device=DEVICE)

        def run_batch():
            inputs = torch.randn(1, 1, 8, 16, device=DEVICE)
            loss = model(flex_attention(inputs, inputs, inputs)).mean().neg().exp().neg().log()
            loss.backward()
            return loss

        verdict = spikeguard.Guard(model, torch.optim.SGD(model.parameters())).step(run_batch)
        assert not verdict.applied
        assert "aten::log" in verdict.events[0].origin

    def test_a_monitor_leaves_compiled_dropout_as_it_is(self):
        job = Job(wrap=compiled, model_options=LAYER_NORM)
        expected = job.prepare().backward(job.data[0])
        job.prepare()
        with torch.compiler.set_stance("fail_on_recompile"), spikeguard.Monitor(job.model) as seen:
            assert job.backward(job.data[0]) == expected
        assert {"act/model", "act_grad/model", "grad/0.weight"} <= seen.report().keys()

    def test_without_dropout_a_monitor_looks_inside(self):
        model = compiled(new_model(dropout=0))
        with spikeguard.Monitor(model) as monitor:
            model(torch.ones(4, 8, device=DEVICE))
        assert "act/4" in monitor.report()


def capture(job):
    """Returns a function that runs a batch as a graph does: the same loss and gradients each time,
    filled anew. Without CUDA, copies stand in for the graph."""
    held = [each.clone() for each in job.data[0]]
    parameters = list(job.model.parameters())
    if DEVICE.type == "cuda":
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            job.backward(held)
        torch.cuda.current_stream().wait_stream(side)
        job.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = job.backward(held)
        replay = graph.replay
    else:
        loss = job.backward(held).detach()
        gradients = [each.grad.data for each in parameters]

        def replay():
            loss.data.copy_((fresh := job.losses_of(held).mean()).detach())
            torch._foreach_copy_(gradients, torch.autograd.grad(fresh, parameters))

    torch.manual_seed(100)

    def run_batch(batch):
        torch._foreach_copy_(held, list(batch))
        replay()
        return loss

    return run_batch


@contextmanager
def capturing():
    if DEVICE.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield torch.ones(1, device=DEVICE)
        return
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        yield torch.ones(1)


class TestGraphs:
    @pytest.mark.parametrize("retries", [False, True])
    def test_replays_train_as_the_eager_passes_do(self, retries):
        faults = {20: "nan-loss", 30: "spike"}
        expected = Job(faults, model_options=LAYER_NORM).train(max_grad_norm=0.3)
        job = Job(faults, model_options=LAYER_NORM).prepare()
        run_batch = capture(job)
        with job.new_guard(max_grad_norm=0.3, gradients_in_place=True) as guard:
            for batch in guard.batches(job.data):
                given = (lambda batch=batch: run_batch(batch)) if retries else run_batch(batch)
                job.verdicts.append(guard.step(given))
        assert job.refused() == [20, 30]
        assert_same(job.state(), expected.state())

    def test_a_rollback_leaves_the_graphs_memory_in_use(self):
        job = Job(model_options=LAYER_NORM).prepare()
        run_batch = capture(job)
        with job.new_guard(gradients_in_place=True, snapshot_every=4) as guard:
            for batch in guard.batches(job.data):
                job.verdicts.append(verdict := guard.step(run_batch(batch)))
                if verdict.batch == 26 and verdict.applied:
                    job.model[-1].bias.detach().fill_(math.nan)
        expected = Job(model_options=LAYER_NORM).train_unguarded(without=job.abandoned())
        assert_same(job.state(), expected.state())

    def test_a_replayed_step_has_one_wait(self):
        job = Job(model_options=LAYER_NORM).prepare()
        run_batch, guard = capture(job), job.new_guard(gradients_in_place=True)
        for batch in job.data[:5]:
            guard.step(run_batch(batch))
        with counting() as counts:
            assert guard.step(run_batch(job.data[5])).applied
        assert +counts == {"waits": 1, "ahead": 1}

    def test_a_guard_that_has_dropped_the_gradients_says_what_to_set(self):
        job = Job(model_options=LAYER_NORM).prepare()
        run_batch, guard = capture(job), job.new_guard()
        assert guard.step(run_batch(job.data[0]).detach()).applied
        with refused("gradients_in_place=True"):
            guard.step(run_batch(job.data[1]).detach())

    def test_a_loss_that_is_added_up_in_one_tensor_is_no_graph(self):
        job, total = Job().prepare(), torch.zeros((), device=DEVICE)
        guard = job.new_guard()
        assert guard.step(total.add_(job.backward(job.data[0]).detach())).applied
        assert guard.step(total.zero_(), weight=0).applied

    @pytest.mark.parametrize("call", ["observe", "step", "check", "run", "log"])
    def test_a_call_during_a_capture_is_refused_by_name(self, call):
        job = Job().prepare()
        guard = job.new_guard()
        with capturing() as value, refused(f"guard.{call} was called while a CUDA graph"):
            arguments = {"check": [], "run": [job.losses_of, job.data[0]], "log": [{"x": value}]}
            getattr(guard, call)(*arguments.get(call, [value]))
        assert guard.step(job.backward(job.data[0])).applied
