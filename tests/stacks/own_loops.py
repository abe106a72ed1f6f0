"""The toy in a loop of the user's own, under Accelerate, Lightning Fabric and DeepSpeed."""

import os
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from job import (
    ACCUMULATION,
    BATCHES_IN_EPOCH,
    ROWS,
    ending_of,
    loss_of,
    new_data,
    new_model,
    new_optimizer,
    whole_weights,
    zero_config,
)
from torch.utils.data import DataLoader, DistributedSampler

import spikeguard


def new_scaler():
    """It soon overflows, and is never large for long."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=8)


def reset_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def new_accelerator(stage):
    from accelerate import Accelerator, DeepSpeedPlugin

    reset_accelerate()
    if stage is None:
        return Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    sizes = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": ACCUMULATION}
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_config(stage, **sizes)))


def accelerate(job, has_scaler=False, stage=None, owns_loop=False):
    """With `owns_loop` the guard draws the batches and saves, and without it `save_state` does."""
    accelerator = new_accelerator(stage)
    if has_scaler:
        # Accelerate makes none for a CPU.
        accelerator.scaler = new_scaler()
    model = new_model()
    optimizer, scheduler = new_optimizer(model.parameters(), job)
    loader = DataLoader(new_data(), ROWS, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    guard = None
    if job.guard is not None:
        saving = {"checkpoint_every": job.checkpoint_every} if owns_loop else {}
        guard = spikeguard.Guard(model, optimizer, scheduler=scheduler, **job.options, **saving)
    saves_state = guard is not None and job.checkpoint_every and not owns_loop
    if saves_state:
        accelerator.register_for_checkpointing(guard)
    if saves_state and job.resumes:
        accelerator.load_state(job.folder / "state")
    draws = guard is not None and (owns_loop or saves_state)
    micro_batches = 0
    for _ in guard.epochs(job.epochs) if draws else range(job.epochs):
        for batch in guard.batches(loader) if draws else loader:
            index = guard.position.batch if guard else micro_batches // ACCUMULATION
            micro_batches += 1
            with accelerator.accumulate(model):
                with torch.autocast("cpu", torch.float16) if has_scaler else nullcontext():
                    loss = job.spoil(loss_of(model, batch), index)
                accelerator.backward(loss)
                if guard is None:
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                else:
                    guard.step(loss)
            if (
                saves_state
                and accelerator.sync_gradients
                and (index + 1) % job.checkpoint_every == 0
            ):
                accelerator.save_state(job.folder / "state")
    if guard is not None:
        guard.close()
    return ending_of(whole_weights(model))


def fabric(job, has_scaler=False, runs=False):
    """With `runs`, the guard also runs the backward pass."""
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    plugins = [MixedPrecision("16-mixed", "cpu", new_scaler())] if has_scaler else []
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=plugins)
    fabric.launch()
    model = new_model()
    optimizer, scheduler = new_optimizer(model.parameters(), job)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(new_data(), ROWS * ACCUMULATION, shuffle=True))
    if job.guard is None:
        scaler = plugins[0].scaler if has_scaler else None
        for epoch in range(job.epochs):
            for index, batch in enumerate(loader, epoch * BATCHES_IN_EPOCH):
                scale = scaler and scaler.get_scale()
                fabric.backward(job.spoil(loss_of(model, batch), index))
                optimizer.step()
                optimizer.zero_grad()
                if not scaler or scaler.get_scale() >= scale:
                    scheduler.step()
        return ending_of(model.parameters())
    options = job.options | {"scheduler": scheduler, "checkpoint_every": job.checkpoint_every}
    with spikeguard.Guard(model, optimizer, **options) as guard:

        def spoilt_loss(batch):
            return job.spoil(loss_of(model, batch), guard.position.batch)

        for _ in guard.epochs(job.epochs):
            for batch in guard.batches(loader):
                if runs:
                    guard.run(spoilt_loss, batch)
                else:
                    fabric.backward(loss := spoilt_loss(batch))
                    guard.step(loss)
    return ending_of(model.parameters())


def deepspeed(job, stage, runs=False, **config):
    import deepspeed

    model = new_model()
    optimizer, scheduler = new_optimizer(model.parameters(), job)
    sizes = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": ACCUMULATION}
    config = zero_config(stage, gradient_clipping=2.0, **sizes, **config)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    dtype, data = engine.get_data_types()[0], new_data()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, ROWS, sampler=sampler)
    guard = None
    if job.guard is not None:
        saving = {"checkpoint_every": job.checkpoint_every}
        guard = spikeguard.Guard(engine, engine.optimizer, **job.options, **saving)

    def spoilt_loss(batch):
        index = guard.position.batch if guard else engine.global_steps
        return job.spoil(loss_of(engine, batch, dtype), index)

    draws = guard is not None and (job.checkpoint_every or runs)
    for epoch in guard.epochs(job.epochs) if draws else range(job.epochs):
        sampler.set_epoch(epoch)
        if guard is not None and runs:
            for items in guard.batches(loader, accumulate=ACCUMULATION):
                guard.run(spoilt_loss, items)
            continue
        for batch in guard.batches(loader) if draws else loader:
            engine.backward(loss := spoilt_loss(batch))
            guard.step(loss) if guard else engine.step()
    if guard is not None:
        guard.close()
    ending = ending_of(whole_weights(model))
    engine.destroy()
    dist.barrier()
    return ending


_OFFLOAD = {
    "zero_options": {"offload_optimizer": {"device": "cpu"}},
    "zero_force_ds_cpu_optimizer": False,
}
_BFLOAT = {"bf16": {"enabled": True}}
STACKS = {
    "accelerate": accelerate,
    "accelerate_scaler": partial(accelerate, has_scaler=True),
    "accelerate_batches": partial(accelerate, owns_loop=True),
    "accelerate_zero2": partial(accelerate, stage=2, owns_loop=True),
    "fabric": fabric,
    "fabric_mixed_run": partial(fabric, has_scaler=True, runs=True),
    "zero1": partial(deepspeed, stage=1),
    "zero2": partial(deepspeed, stage=2),
    "zero3": partial(deepspeed, stage=3),
    "zero1_bf16": partial(deepspeed, stage=1, **_BFLOAT, data_types={"grad_accum_dtype": "fp32"}),
    "zero2_fp16": partial(deepspeed, stage=2, fp16={"enabled": True, "initial_scale_power": 20}),
    "zero2_offload": partial(deepspeed, stage=2, **_OFFLOAD),
    "zero2_run": partial(deepspeed, stage=2, runs=True),
    "zero3_bf16_run": partial(deepspeed, stage=3, runs=True, **_BFLOAT),
    "zero3_offload": partial(deepspeed, stage=3, **_OFFLOAD),
}
