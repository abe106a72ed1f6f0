"""Fabric, Lightning's Trainer and the Trainer of Transformers, on two ranks under torchrun."""

import itertools
import math

import lightning
import lightning_toy
import pytest
import torch
import transformers
import transformers_toy
from jobs import run_cases
from lightning.fabric.utilities import spike as theirs
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from toy import LENIENT, assert_same, excluded_in, loss_of, new_data, new_model, refused

import spikeguard
from spikeguard.lightning import GuardCallback, SpikeDetection, TrainingSpikeException

DDP = {"devices": 2, "strategy": "ddp"}


def launched_fabric():
    fabric = lightning.Fabric(accelerator="cpu", **DDP)
    fabric.launch()
    return fabric


def case_the_fabric_cases_on_two_ranks_pass_with_either_import(job):
    fabric = launched_fabric()
    imports = [
        (SpikeDetection, TrainingSpikeException),
        (theirs.SpikeDetection, theirs.TrainingSpikeException),
    ]
    cases = itertools.product(imports, [3.0, math.inf, -math.inf, math.nan], [True, False], [0, 1])
    for number, (classes, *case) in enumerate(cases):
        lightning_toy.check_fabric_case(fabric, *classes, job.folder / str(number), *case)


def case_the_plain_guard_takes_what_fabric_has_set_up(job):
    fabric, inner = launched_fabric(), new_model()
    model, optimizer = fabric.setup(inner, torch.optim.AdamW(inner.parameters()))
    guard, verdicts = spikeguard.Guard(model, optimizer), []
    for fault in (None, "nan-grad" if job.rank else None, None):
        loss = loss_of(model, new_data(seed=job.rank)[:8], fault)
        fabric.backward(loss)
        verdicts.append(guard.step(loss))
    assert [each.applied for each in verdicts] == [True, False, True]
    assert verdicts[1].events[0].parameters == "0.weight"
    assert_same(*job.share([each.detach() for each in model.parameters()]))


def case_the_drop_in_refuses_a_bad_start_on_all_ranks(job):
    with refused("rank 1: the option window"):
        lightning_toy.fit(job.folder, SpikeDetection(window=5 + job.rank), **DDP)
    with refused("cannot write /dev/null"):
        lightning_toy.fit(job.folder, SpikeDetection(exclude_batches_path="/dev/null/x"), **DDP)


def case_the_drop_in_resumes_each_ranks_own_window(job):
    first, second = SpikeDetection(rtol=50), SpikeDetection(rtol=50)
    lightning_toy.fit(job.folder, first, lightning_toy.saving(job.folder), max_epochs=1, **DDP)
    resume = {"ckpt_path": job.folder / "step=4.ckpt", **DDP}
    lightning_toy.fit(job.folder, second, max_epochs=1, **resume)
    assert second.state_dict() == first.state_dict()
    assert len(set(job.share(second.last_val))) == 2
    with pytest.raises(TrainingSpikeException, match="in batch 2"):
        lightning_toy.fit(
            job.folder, second, faults={(1, 2): "spike"} if job.rank else {}, **resume
        )


def case_the_callback_under_ddp(job):
    lightning.seed_everything(job.rank)
    faults = {(2, 3): "spike", (3, 2): "nan-grad"} if job.rank else {(2, 0): "nan-loss"}
    options = {"faults": faults, "max_epochs": 4, **DDP}
    saving = lightning_toy.saving(job.folder, every_n_train_steps=1)
    whole = lightning_toy.fit(job.folder, GuardCallback(**LENIENT), saving, **options)
    lines = spikeguard.read_exclusions(job.folder / "spikeguard").lines
    assert [(line["batch"], line["ranks"]) for line in lines] == [(8, [0]), (9, [1]), (13, [0, 1])]
    assert_same(*job.share([each.detach() for each in whole.parameters()]))

    checkpoint = job.folder / "step=6.ckpt"
    resumed = lightning_toy.fit(
        job.folder, GuardCallback(**LENIENT), ckpt_path=checkpoint, **options
    )
    assert_same(list(resumed.parameters()), list(whole.parameters()))


def case_the_callback_keeps_one_ranks_nan_out_of_the_checkpoints(job):
    saving = ModelCheckpoint(job.folder, "{step}", every_n_train_steps=2, save_on_exception=True)
    with pytest.raises(TrainingSpikeException, match="running_var is not finite on rank 1"):
        lightning_toy.fit(
            job.folder, GuardCallback(**LENIENT), lightning_toy.Spoiler(6, rank=1), saving, **DDP
        )
    assert [file.name for file in job.folder.glob("*.ckpt")] == ["step=4.ckpt"]


def case_the_callback_with_fsdp2(job):
    class Sharded(lightning_toy.Module):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    module, callback = Sharded({(2, 3): "nan-grad"} if job.rank else {}), GuardCallback(**LENIENT)
    lightning_toy.fit(job.folder, callback, module=module, devices=2, strategy=strategy)
    assert (excluded_in(job.folder / "spikeguard"), module.global_step) == ([9], 11)


def case_the_mixin_under_ddp(job):
    # On several CPU ranks, Transformers loads to "cpu:0", which torch.load does not know.
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    faults = {9: 100} if job.rank else {6: math.nan}
    saving = {"save_strategy": "steps", "save_steps": 5}
    whole = transformers_toy.train(job.folder, {}, faults, **saving)
    lines = spikeguard.read_exclusions(job.folder / "spikeguard").lines
    assert [(line["batch"], line["ranks"]) for line in lines] == [(6, [0]), (9, [1])]
    assert whole.verdict.loss == pytest.approx(whole.state.log_history[-2]["loss"], rel=1e-5)
    assert_same(*job.share(whole.frozen()))

    resumed = transformers_toy.train(job.folder, {}, faults, resume=job.folder / "checkpoint-5")
    assert resumed.trained == {5, 7, 8, 10, 11}
    assert_same(resumed.frozen(), whole.frozen())


def case_the_mixin_keeps_one_ranks_infinity_out_of_the_checkpoints(job):
    class SavingAlone(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if job.rank == 0:
                trainer.save_model(str(job.folder / "alone"))

    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    trainer = transformers_toy.new_trainer(job.folder, {}, **saving)
    trainer.add_callback(transformers_toy.Spoiler(5, rank=1))
    trainer.add_callback(SavingAlone())
    with pytest.raises(spikeguard.TrainingSpikeException, match="is not finite on rank 1"):
        trainer.train()
    assert [folder.name for folder in job.folder.glob("checkpoint-*")] == ["checkpoint-4"]


if __name__ == "__main__":
    run_cases(globals())
