"""Posts to a chat whenever the guard acts: `python chat_webhook.py URL`."""

import json
import sys
from urllib.request import Request, urlopen

import torch

import spikeguard


def tell_the_chat(event: spikeguard.Event) -> None:
    if event.action != "observe":
        body = json.dumps({"text": f"spikeguard: {event}"}).encode()
        urlopen(Request(sys.argv[1], body, {"Content-Type": "application/json"}), timeout=5).close()


torch.manual_seed(0)
model, batches = torch.nn.Linear(8, 1), torch.randn(50, 32, 8)
batches[30] = float("nan")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with spikeguard.Guard(model, optimizer, on_event=tell_the_chat) as guard:
    for batch in guard.batches(batches):
        guard.run(lambda inputs: (model(inputs) - inputs[:, :1]).square().mean(), batch)
    print(f"trained for {guard.position.step} steps")
