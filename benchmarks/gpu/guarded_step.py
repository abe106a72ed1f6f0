"""The Python guard on the device that the argument names."""

import math
import sys

import torch

import spikeguard


def expect(holds: bool, what: str) -> None:
    print("ok    " if holds else "FAILED", "", what)
    if not holds:
        sys.exit(1)


def main(device: str) -> None:
    model = torch.nn.Linear(300, 200, bias=False, device=device)
    guard = spikeguard.Guard(model, torch.optim.AdamW(model.parameters()), max_grad_norm=0.1)

    for poison in (0.0, math.nan, 0.0):
        before = model.weight.detach().clone()
        loss = model(torch.randn(64, 300, device=device)).square().mean()
        (gradient,) = torch.autograd.grad(loss, model.weight)
        gradient[3, 5] += poison
        model.weight.grad = gradient
        found = spikeguard.scan([gradient])
        exact = float(gradient.double().nan_to_num(0).square().sum().sqrt())
        expect(math.isclose(found.norm, exact, rel_tol=1e-6), "the norm is right")

        applied = guard.step(loss).applied
        moved = not torch.equal(model.weight, before)
        if math.isnan(poison):
            expect(found.non_finite == 1 and not applied and not moved, "a NaN gradient is skipped")
        else:
            expect(found.non_finite == 0 and applied and moved, "a healthy batch is applied")


if __name__ == "__main__":
    main(sys.argv[1])
