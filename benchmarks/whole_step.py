"""A whole guarded step, beside one that calls `clip_grad_norm_` and one under OLMo-core's rule.

On "cuda" the model is GPT-2 small under bf16 autocast. On "cpu", the default, it is a small one.
"""

import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from paired import Paired, Work, print_result, time_paired
from torch import Tensor, nn
from torch.nn import functional

import spikeguard

DEVICE = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
IS_GPU = DEVICE.type == "cuda"
WIDTH, LAYERS, VOCABULARY, CONTEXT, ROWS = (
    (768, 12, 50304, 1024, 8) if IS_GPU else (128, 4, 256, 64, 12)
)
PREFIX = "gpu_" if IS_GPU else ""
# So low that every step is clipped.
MAX_NORM = 0.01
ROUNDS, STEPS_IN_A_ROUND = (15, 4) if IS_GPU else (101, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.into_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out_of_heads = nn.Linear(WIDTH, WIDTH)
        widened = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), *widened)

    def forward(self, states: Tensor) -> Tensor:
        heads = self.into_heads(states).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        states = states + self.out_of_heads(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class Gpt(nn.Module):
    """It returns one loss for each row of tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, WIDTH) * 0.02)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, text: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=IS_GPU):
            states = self.blocks(functional.embedding(text[:, :-1], self.tokens) + self.places)
            logits = functional.linear(states, self.tokens).flatten(0, 1)
            losses = functional.cross_entropy(logits, text[:, 1:].flatten(), reduction="none")
        return losses.view(len(text), -1).mean(1)


def texts() -> Iterator[Tensor]:
    while True:
        yield torch.randint(VOCABULARY, (ROWS, CONTEXT + 1), device=DEVICE)


def clipped(model: nn.Module, optimizer: Any, rule: Callable[..., Tensor] | None = None) -> Work:
    parameters, data = list(model.parameters()), texts()

    def step() -> None:
        loss = model(next(data)).mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.found_inf = rule(loss.detach(), norm) if rule else None
        optimizer.step()
        del optimizer.found_inf
        optimizer.zero_grad()

    return step


def six_sigmas() -> Callable[[Tensor, Tensor], Tensor]:
    """OLMo-core's rule, which never waits. Here it holds the fused step, its cheapest form."""
    losses, norms = (deque(torch.rand(128, device=DEVICE) * 100, maxlen=128) for _ in range(2))

    def is_spike(value: Tensor, window: deque[Tensor]) -> Tensor:
        deviation, mean = torch.std_mean(torch.stack(tuple(window)))
        window.append(value)
        return value - mean > 6 * deviation

    return lambda loss, norm: (is_spike(loss, losses) | is_spike(norm, norms)).float()


def in_a_row(step: Work, seconds: list[float]) -> Work:
    """The device runs behind the host, so only some steps in a row show what a wait costs."""

    def work() -> None:
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_ROUND):
            step()
        if IS_GPU:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)

    return work


def compare(model: nn.Module, label: str, *, recover: bool = False, fused: bool = True) -> None:
    """Both sides train the one model in turn, since two would differ by where their memory lies."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused or None)
    peers = {"step_vs_clip": clipped(model, optimizer)}
    if fused:
        peers["step_vs_olmo"] = clipped(model, optimizer, six_sigmas())
    options: dict[str, Any] = {"max_grad_norm": MAX_NORM, "recover": recover}
    with (
        tempfile.TemporaryDirectory() as folder,
        spikeguard.Guard(model, optimizer, directory=folder, **options) as guard,
    ):
        batches = guard.batches(texts())

        def guarded() -> None:
            if not guard.run(model, next(batches)).applied:
                raise RuntimeError("a healthy batch was not applied")

        for _ in range(40 if recover else 8):
            guarded()
        ours: list[float] = []
        theirs: list[float] = []
        for key, peer in peers.items():
            result = time_paired(in_a_row(guarded, ours), in_a_row(peer, theirs), ROUNDS)
            times = (each / STEPS_IN_A_ROUND for each in result[:2])
            print_result(
                PREFIX + key if fused else PREFIX + "unfused_step",
                label,
                Paired(*times, result.ratio),
            )
        if recover:
            # A median leaves out the steps that take a snapshot.
            means = [sum(each) / len(each) / STEPS_IN_A_ROUND for each in (ours, theirs)]
            print_result(PREFIX + "young_recover", label, Paired(*means, means[0] / means[1]))
        batches.close()


def main() -> None:
    torch.manual_seed(0)
    with DEVICE:
        model = Gpt()
    compare(model, "recover off")
    compare(model, "recover on", recover=True)
    compare(model, "recover off", fused=False)
    if IS_GPU:
        compiled: Any = torch.compile(model)
        compare(compiled, "compiled, recover off")
        compare(compiled, "compiled, recover on", recover=True)


if __name__ == "__main__":
    main()
