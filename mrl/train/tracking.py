"""Sends a run's params, metrics and sample tables to MLflow."""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mrl.config.load import flatten
from mrl.config.schema import Config
from mrl.config.section import without_password
from mrl.errors import UserError, first_line
from mrl.train.mlflow_store import RunStore
from mrl.train.run_dir import RunDir
from mrl.types import Metrics, Sample

TABLE, TABLE_ROWS = "samples.json", 16
# MLflow rewrites a table to append to it, so a run adds to it this many times at most.
TABLE_UPDATES = 50
# MLflow would otherwise guess the kind. The view that its UI opens in is kept by the browser, whatever this says.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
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

    def __init__(self, run_dir: RunDir, last_step: int, warn: Callable[[str], None]) -> None:
        if not find_spec("mlflow"):
            raise UserError("MLflow is not installed; pip install mlflow, or set tracking.enabled=false")
        for name, value in CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        self.run_dir, self.warn, self.has_warned, self.is_closed = run_dir, warn, False, False
        self.logged: dict[str, set[int]] = {}  # the steps that MLflow already had, by the prefix of their metrics
        self.table_every = -(-last_step // TABLE_UPDATES)
        self.thread = ThreadPoolExecutor(1)
        config, folder, earlier_run = run_dir.config, run_dir.path, run_dir.tracking_run
        server = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        try:
            self.store = None if server else RunStore(run_dir)
            self.client = MlflowClient(self.store.uri if self.store else server)
            experiment = self._experiment(config.tracking.experiment, None if server else (folder / "mlflow").as_uri())
            if earlier_run and self.client.search_runs([experiment], f"attributes.run_id = '{earlier_run}'"):
                self.run_id = earlier_run
                self.client.update_run(self.run_id, "RUNNING")
                self._send(self._rewind, run_dir.start.step)
            else:
                self.run_id = self.client.create_run(experiment, run_name=folder.name).info.run_id
                self._log_params(config)
        except MlflowException as error:
            problem = without_password(first_line(error))[:300]
            raise UserError(f"cannot use MLflow ({problem}); check tracking.uri and MLFLOW_TRACKING_URI") from None
        if self.store:
            self.store.publish()

    def _experiment(self, name: str, artifacts: str | None) -> str:
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name, artifacts, EXPERIMENT_TAGS)

    def _log_params(self, config: Config) -> None:
        from mlflow.entities import Param

        params = flatten(config.model_dump(mode="json", exclude={"tracking"}))
        self.client.log_batch(self.run_id, params=[Param(key, str(value)) for key, value in params.items()])

    def _rewind(self, run_id: str, step: int) -> None:
        """Removes what later steps logged, as they will run again. A server's points cannot be removed."""
        if self.store:
            self.store.forget_after(run_id, step)
        if any(artifact.path == TABLE for artifact in self.client.list_artifacts(run_id)):
            table: dict[str, Any] = {"columns": [], "data": []}
            with TemporaryDirectory() as scratch, suppress(ValueError):  # a kill may have cut it short
                table = json.loads(Path(self.client.download_artifacts(run_id, TABLE, scratch)).read_bytes())
            self.client.log_dict(run_id, table | {"data": [row for row in table["data"] if row[0] <= step]}, TABLE)

    def log_metrics(self, step: int, metrics: Metrics, prefix: str) -> None:
        self.thread.submit(self._send, self._log_once, step, metrics, prefix, int(time.time() * 1000))

    def _log_once(self, run_id: str, step: int, metrics: Metrics, prefix: str, now: int) -> None:
        from mlflow.entities import Metric

        if prefix not in self.logged:
            always = prefix + ("reward_mean" if "reward_mean" in metrics else "loss")
            self.logged[prefix] = {point.step for point in self.client.get_metric_history(run_id, always)}
        if step not in self.logged[prefix]:
            finite = {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
            self.client.log_batch(run_id, [Metric(prefix + key, value, now, step) for key, value in finite.items()])
            if self.store:
                self.store.publish_if_due()

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None:
        if samples and (step - 1) % self.table_every == 0:
            shown = samples[:TABLE_ROWS]
            table: dict[str, list[Any]] = {"step": [step] * len(shown)}
            table |= {key: [str(getattr(sample, key)) for sample in shown] for key in ("prompt", "response", "answer")}
            table |= {key: [getattr(sample, key) for sample in shown] for key in ("group", "reward", "advantage")}
            self.thread.submit(self._send, self.client.log_table, table, TABLE)

    def close(self, status: str) -> None:
        """Only the first status counts."""
        was_closed, self.is_closed = self.is_closed, True
        if not was_closed:
            self.thread.shutdown(cancel_futures=self.has_warned)
            self._send(self._terminate, status)

    def _terminate(self, run_id: str, status: str) -> None:
        self.client.set_terminated(run_id, status)
        if self.store:
            self.store.publish()
            self.store.scratch.cleanup()

    def _send(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            self.run_dir.lease.check()
            method(self.run_id, *arguments)
        except Exception as error:  # a store may raise anything, and metrics.jsonl has it all
            if not self.has_warned:
                self.warn(
                    f"MLflow missed some figures; metrics.jsonl has them all ({without_password(first_line(error))})"
                )
            self.has_warned = True
