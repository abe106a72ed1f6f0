"""The drop-in SpikeDetection beside Lightning's own, on one Fabric and the same losses."""

import argparse
import itertools
import tempfile
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection as LightningSpikeDetection
from paired import Work, print_result, time_paired

from spikeguard.lightning import SpikeDetection


def stepper(callback: Any, fabric: Fabric) -> Work:
    noise = torch.randn(4096, generator=torch.Generator().manual_seed(fabric.global_rank))
    batches = enumerate(itertools.cycle((3 + 0.02 * noise).unbind()))

    def step() -> None:
        index, loss = next(batches)
        callback.on_train_batch_end(fabric=fabric, loss=loss, batch=None, batch_idx=index)

    return step


def measure(fabric: Fabric, folder: str) -> None:
    ours = stepper(SpikeDetection(exclude_batches_path=folder), fabric)
    peer = stepper(LightningSpikeDetection(exclude_batches_path=folder), fabric)
    if fabric.world_size == 1:
        print_result("python_vs_lightning", "1 rank", time_paired(ours, peer, 101, 100))
        return
    result = time_paired(ours, peer, 41, 30)
    if fabric.is_global_zero:
        print_result("python_vs_lightning_gloo", f"{fabric.world_size} ranks", result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    ranks = parser.parse_args().ranks
    fabric = Fabric(accelerator="cpu", devices=ranks, strategy="ddp_fork" if ranks > 1 else "auto")
    with tempfile.TemporaryDirectory() as folder:
        fabric.launch(measure, folder)


if __name__ == "__main__":
    main()
