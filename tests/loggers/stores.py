"""Read back what W&B has stored offline, and what MLflow has in a local store."""

import collections
import dataclasses
import json
import pathlib
import struct

import mlflow
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _FRAME = 32768, struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@dataclasses.dataclass
class Stored:
    id: str = ""
    name: str = ""
    place: str = ""
    """The project, or the experiment."""
    steps: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(dict))
    alerts: list = dataclasses.field(default_factory=list)
    pictures: list = dataclasses.field(default_factory=list)
    has_failed: bool | None = None

    @property
    def keys(self):
        return {key for values in self.steps.values() for key in values}


def _records(path):
    """W&B's file is a LevelDB log after a header of 7 bytes: records in frames within blocks."""
    data, offset, parts = path.read_bytes(), 7, b""
    while offset + _FRAME.size <= len(data):
        if -offset % _BLOCK in range(1, _FRAME.size):
            offset += -offset % _BLOCK
            continue
        _, length, part = _FRAME.unpack_from(data, offset)
        offset += _FRAME.size + length
        parts += data[offset - length : offset]
        if part in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""


def in_wandb(folder):
    """The runs by name. The launches of one id are joined, the earliest first."""
    runs = {}
    for path in sorted(
        pathlib.Path(folder).rglob("*.wandb"), key=lambda path: path.stat().st_mtime
    ):
        run = runs.setdefault(path.stem, Stored())
        for record in _records(path):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.id, run.name = record.run.run_id, record.run.display_name
                run.place = record.run.project
            elif kind == "history":
                items = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json)
                    for item in record.history.item
                }
                assert items.pop("step", items["_step"]) == items["_step"]
                logged = {key: items[key] for key in items if not key.startswith("_")}
                run.steps[items["_step"]].update(logged)
            elif kind == "alert":
                run.alerts.append(record.alert.text)
            elif kind == "exit":
                run.has_failed = bool(record.exit.exit_code)
        run.pictures += path.parent.rglob("*.png")
    return list(runs.values())


def in_mlflow(folder):
    client, runs = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db"), []
    for experiment in client.search_experiments():
        for found in client.search_runs([experiment.experiment_id], order_by=["start_time"]):
            info = found.info
            run = Stored(info.run_id, info.run_name, experiment.name)
            for key in found.data.metrics:
                for metric in sorted(client.get_metric_history(run.id, key), key=_written):
                    run.steps[metric.step][key.replace("_root_", "(root)")] = metric.value
            artifacts = pathlib.Path(info.artifact_uri.removeprefix("file://"))
            for path in sorted(artifacts.glob("alerts/*.json")):
                run.alerts += [alert["message"] for alert in json.loads(path.read_text())]
            run.pictures += artifacts.rglob("*.png")
            run.has_failed = {"FAILED": True, "FINISHED": False}.get(info.status)
            runs.append(run)
    return runs


def _written(metric):
    return metric.timestamp
