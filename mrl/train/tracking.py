"""Sends a run's params, metrics and sample tables to MLflow."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mrl.config.load import flatten
from mrl.config.schema import Config
from mrl.config.section import without_password
from mrl.errors import UserError, first_line
from mrl.types import Metrics, Sample

TABLE_ROWS = 16
# MLflow rewrites a table to append to it, so a run adds to it this many times at most.
TABLE_UPDATES = 50
CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class Tracker:
    """Logs from a thread of its own, so that a slow or lost server never holds up training."""

    def __init__(self, config: Config, last_step: int, earlier_run: str | None, warn: Callable[[str], None]) -> None:
        for name, value in CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        self.warn, self.has_warned = warn, False
        self.table_every = -(-last_step // TABLE_UPDATES)
        self.thread = ThreadPoolExecutor(1)
        folder = Path(config.run.dir)
        server = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        try:
            self.client = MlflowClient(server or f"sqlite:///{folder / 'mlflow.db'}")
            experiment = self._experiment(config.tracking.experiment, None if server else (folder / "mlflow").as_uri())
            if earlier_run and self.client.search_runs([experiment], f"attributes.run_id = '{earlier_run}'"):
                self.run_id = earlier_run
                self.client.update_run(self.run_id, "RUNNING")
            else:
                self.run_id = self.client.create_run(experiment, run_name=folder.name).info.run_id
                self._log_params(config)
        except MlflowException as error:
            problem = without_password(first_line(error))[:300]
            raise UserError(f"cannot use MLflow ({problem}); check tracking.uri and MLFLOW_TRACKING_URI") from None

    def _experiment(self, name: str, artifacts: str | None) -> str:
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name, artifacts)

    def _log_params(self, config: Config) -> None:
        from mlflow.entities import Param

        params = flatten(config.model_dump(mode="json", exclude={"tracking"}))
        self.client.log_batch(self.run_id, params=[Param(key, str(value)) for key, value in params.items()])

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        batch = [Metric(key, v, now, step) for key, v in metrics.items() if v is not None and math.isfinite(v)]
        self.thread.submit(self._send, self.client.log_batch, batch)

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None:
        if samples and (step - 1) % self.table_every == 0:
            shown = samples[:TABLE_ROWS]
            table: dict[str, list[Any]] = {"step": [step] * len(shown)}
            table |= {key: [str(getattr(sample, key)) for sample in shown] for key in ("prompt", "response", "answer")}
            table |= {key: [getattr(sample, key) for sample in shown] for key in ("group", "reward", "advantage")}
            self.thread.submit(self._send, self.client.log_table, table, "samples.json")

    def close(self, status: str) -> None:
        self.thread.shutdown(cancel_futures=self.has_warned)
        self._send(self.client.set_terminated, status)

    def _send(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            method(self.run_id, *arguments)
        except Exception as error:  # a store may raise anything, and metrics.jsonl has it all
            if not self.has_warned:
                self.warn(
                    f"MLflow missed some figures; metrics.jsonl has them all ({without_password(first_line(error))})"
                )
            self.has_warned = True
