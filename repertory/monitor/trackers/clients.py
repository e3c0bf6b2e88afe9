"""Weights & Biases and MLflow, through their own clients. Their own variables set them up."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from repertory.store.directory import RunDirectory
from repertory.store.journal import position

PROJECT = "repertory"
RUN_ID_TAG = "repertory.run_id"

Record = Mapping[str, float]


class Tracked(NamedTuple):
    """A run, as a tracker is told of it. `settings` go by their whole names."""

    directory: RunDirectory
    run_id: str
    settings: dict[str, Any]


class Client(Protocol):
    """An experiment tracker's client. Building one finds the tracker's own record of this run, or
    begins it."""

    def send(self, records: Sequence[Record]) -> None: ...

    def finish(self, status: str) -> None: ...


class WandbClient:
    def __init__(self, run: Tracked) -> None:
        import wandb

        own: dict[str, Any] = {
            "project": PROJECT,
            "name": run.directory.path.name,
            "dir": run.directory.path,
        }
        self._run = wandb.init(
            id=run.run_id,
            resume="allow",
            settings=wandb.Settings(console="off", save_code=False),
            **{key: v for key, v in own.items() if f"WANDB_{key.upper()}" not in os.environ},
        )
        self._run.config.update(run.settings, allow_val_change=True)
        is_offline = run.settings.get("offline.updates")
        # W&B's own step must rise, and an evaluation lies at the env step of its weights.
        self._run.define_metric("*", step_metric="updates" if is_offline else "env_steps")

    def send(self, records: Sequence[Record]) -> None:
        for record in records:
            self._run.log(dict(record))

    def finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status not in ("finished", "stopped")))


class MlflowClient:
    def __init__(self, run: Tracked) -> None:
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.`{RUN_ID_TAG}` = '{run.run_id}'")
        tags, name = {RUN_ID_TAG: run.run_id}, run.directory.path.name
        record = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=name)
        self._id = record.info.run_id
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, so each keeps its first value.
        new = run.settings.keys() - record.data.params.keys()
        client.log_batch(self._id, params=[Param(key, str(run.settings[key])) for key in new])

    def send(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        metrics = [
            Metric(re.sub(r"[^\w./ -]", "_", key), value, now_ms, position(record))
            for record in records
            for key, value in record.items()
            if key != "env_steps"
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self, status: str) -> None:
        ending = {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED")
        self._client.set_terminated(self._id, ending)


CLIENTS: dict[str, Callable[[Tracked], Client]] = {"wandb": WandbClient, "mlflow": MlflowClient}
