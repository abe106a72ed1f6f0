"""The tiny Llama of titan_toy.py, under the recipe among the examples."""

import gc
import sys
from pathlib import Path
from statistics import fmean

from job import BATCHES_IN_EPOCH, Ending

sys.path.append(str(Path(__file__).parents[2] / "examples/stacks"))


def torchtitan(job):
    import titan_toy

    # isort: split
    from titan_guard import guarded

    steps, rate = job.epochs * BATCHES_IN_EPOCH, 1.0 if job.is_too_fast else 0.01
    config = titan_toy.new_config(job.folder, steps, rate, job.checkpoint_every)
    config.metrics.log_freq = 1
    trainer = (config if job.guard is None else guarded(config, **job.options)).build()
    engine, loss_of, logged = trainer.engine, trainer.engine.loss_fn, []

    def spoilt_loss(*args, **kwargs):
        loss, metrics = loss_of(*args, **kwargs)
        return job.spoil(loss, engine.num_completed_steps), metrics

    engine.loss_fn = spoilt_loss
    trainer.metrics_processor.log = lambda step, loss, *_, **__: logged.append(loss)
    trainer.train()
    weights = [each.full_tensor().detach() for each in engine.model_parts[0].parameters()]
    trainer.close()
    gc.collect()
    return Ending(weights, fmean(logged[-20:]), logged)


STACKS = {"torchtitan": torchtitan}
