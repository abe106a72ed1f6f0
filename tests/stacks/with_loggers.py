"""Trains with real MLflow and W&B in the working folder, and prints what they hold of the run."""

# ruff: noqa: E402
import json
import math
import os
import sys
from pathlib import Path

import mlflow
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

sys.path.append(str(Path(__file__).parents[1] / "python"))
sys.modules["mpi4py.MPI"] = None

import lightning_toy
import transformers_toy

from spikeguard.lightning import GuardCallback

URI = Path("mlruns").absolute().as_uri()
os.environ |= {"MLFLOW_TRACKING_URI": URI, "MLFLOW_ALLOW_FILE_STORE": "true"}


def in_loggers(run_id, wandb_prefix):
    client = mlflow.MlflowClient(URI)
    history = client.get_metric_history(run_id, "spikeguard/excluded_batches")
    found = {
        "first": min((each.step, each.value) for each in history),
        "mlflow": client.get_run(run_id).data.metrics["spikeguard/non_finite_events"],
        "wandb": wandb.run.summary[f"{wandb_prefix}spikeguard/excluded_batches"],
    }
    wandb.finish()
    return found


loggers = [MLFlowLogger(tracking_uri=URI), WandbLogger(offline=True)]
lightning_toy.fit("lightning", GuardCallback(), faults={(1, 4): "nan-loss"}, logger=loggers)
results = {"lightning": in_loggers(loggers[0].run_id, "")}

options = {"report_to": ["mlflow", "wandb"], "logging_steps": 20}
transformers_toy.train("transformers", {}, {10: math.nan}, **options)
results["transformers"] = in_loggers(mlflow.last_active_run().info.run_id, "train/")
print(json.dumps(results))
