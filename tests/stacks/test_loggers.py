import json

from launching import HERE, launch


def test_counts_reach_mlflow_and_wandb_at_the_step_of_the_event(tmp_path):
    result = launch(HERE / "with_loggers.py", ranks=1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    # The loss and the gradient are one event each. Transformers counts its steps from 1.
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "lightning": {"first": [10, 1], "mlflow": 2, "wandb": 1},
        "transformers": {"first": [11, 1], "mlflow": 2, "wandb": 1},
    }
