"""`on_event`, and a batch that the program drops itself."""

import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from jobs import HERE
from torch.utils.data import DataLoader
from toy import LENIENT, assert_same, excluded_in, frozen, loss_of, new_data, new_model, refused

import spikeguard


def train(faults=(), drops=(), **options):
    model, faults = new_model(), dict(faults)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with spikeguard.Guard(model, optimizer, **LENIENT | options) as guard:
        for batch in guard.batches(DataLoader(new_data(320), 8, shuffle=True)):
            index = guard.position.batch
            loss = loss_of(model, batch, faults.get(index))
            loss.backward()
            guard.drop("out of memory") if index in drops else guard.step(loss)
    return frozen(model, optimizer)


def test_each_event_is_heard_once_it_is_on_record(tmp_path):
    heard = []

    def on_event(event):
        heard.append((event.batch, event.signal, event.action, event.cause, excluded_in(tmp_path)))

    train({30: "nan-grad"}, directory=tmp_path, on_event=on_event)
    assert heard == [(30, "grad_norm", "skip", None, [30])]


@pytest.mark.parametrize("error", [ValueError("down"), SystemExit("down")])
def test_an_error_in_it_changes_nothing_and_neither_do_its_random_draws(caplog, error):
    def on_event(event):
        torch.rand(1)
        raise error

    faults = dict.fromkeys(range(20, 30, 2), "nan-grad")
    assert_same(train(faults, on_event=on_event), train(faults))
    assert f"on_event failed for batch 20, and the run goes on: {type(error).__name__}: down" in (
        caplog.text
    )
    assert caplog.text.count("on_event failed") == 3


def test_an_interrupt_in_it_still_ends_the_run():
    def on_event(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train({20: "nan-grad"}, on_event=on_event)


def test_a_raise_is_heard_first_and_it_must_be_a_function():
    heard = []
    with pytest.raises(spikeguard.TrainingSpikeException):
        train({30: "spike"}, on_spike="raise", on_event=heard.append)
    assert (heard[0].batch, heard[0].action) == (30, "raise")
    with refused("on_event is 'https://chat', but must be a function"):
        train(on_event="https://chat")


def test_under_recover_it_hears_the_cause_and_of_samples_that_are_dropped():
    model, heard, data = torch.nn.Linear(4, 1), [], new_data(1600)
    data.tensors[1][205] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    guard = spikeguard.Guard(model, optimizer, recover=True, on_event=heard.append)
    for batch in guard.batches(DataLoader(data, 16)):
        if guard.position.batch == 60:
            optimizer.param_groups[0]["lr"] = 3
        guard.run(lambda batch: (model(batch[1]) - batch[2]).square()[:, 0], batch)
    assert (heard[0].cause, heard[0].action, heard[0].dropped_samples) == ("samples", "skip", 1)
    assert str(heard[0]).endswith("is trained on without its broken samples; check sample 205.")
    back = [each for each in heard if each.action == "rollback"][-1]
    assert back.cause == "state"
    assert "the learning rate is capped at" in str(back)


def test_the_webhook_of_the_docs_posts_to_a_server_and_outlives_it(monkeypatch, capsys, caplog):
    posts = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    example = str(HERE.parents[1] / "examples/python/chat_webhook.py")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        monkeypatch.setattr(sys, "argv", [example, f"http://127.0.0.1:{server.server_port}"])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            runpy.run_path(example)
        finally:
            server.shutdown()
    assert posts[0]["text"].startswith("spikeguard: batch 30: loss is nan")
    runpy.run_path(example)
    assert "on_event failed for batch 30, and the run goes on: URLError" in caplog.text
    assert capsys.readouterr().out == "trained for 49 steps\n" * 2


@pytest.mark.parametrize("options", [{}, {"recover": True}, {"on_spike": "raise"}])
def test_a_dropped_batch_is_undone_and_left_out_of_a_restart(tmp_path, caplog, options):
    first = train(drops={10, 11, 12}, directory=tmp_path, **options)
    assert "batch 10: the program has dropped it on rank 0" in caplog.text
    assert "the batch is skipped; out of memory." in caplog.text
    assert excluded_in(tmp_path) == [10, 11, 12]
    assert_same(train(directory=tmp_path, **options), first)


def test_dropping_holds_under_watch_and_spends_the_skip_budget():
    assert_same(train(drops={10}, watch=True), train(drops={10}))
    with pytest.raises(spikeguard.TrainingSpikeException, match="in a row"):
        train(drops=range(5, 40))
