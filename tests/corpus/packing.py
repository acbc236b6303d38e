"""Keep a stored run in about a fortieth of its space, with all that the rules need of it.

Each value is rounded on a logarithmic scale, the rms to within 0.2%. Unpacking writes an ordinary
stored run, which every command reads. Its means and extremes are too coarse for any other use.
"""

import io
import json
import lzma

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.core.records import from_record
from shardscope.core.report import Alert, Tags
from shardscope.core.rows import Row
from shardscope.core.table import RowValues
from shardscope.storage.files import Folder
from shardscope.storage.reader import Store
from shardscope.storage.tables import Selection
from shardscope.storage.writer import RunWriter
from shardscope_hooks import fields as f

LEVELS_PER_OCTAVE = {
    "count": 128,
    "nonzero": 16,
    "mean_square": 128,
    "mean": 256,
    "repeats": 16,
    "max": 2,
    "negmin": 2,
}
EXACT = (f.NANS, f.POSINFS, f.NEGINFS, f.MISSED, f.FIRST_CALL, f.LAST_CALL, f.CLIPPING_LIMIT)
EXACT += tuple(f.NONFINITE_NAMES)
FEW = 64
"""The most elements of a row whose mean is kept."""
LOWEST_OCTAVE = -200


def rounded(values, levels):
    """Integer codes as ``[row, step]``, each as its difference from the step before."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    with np.errstate(divide="ignore"):
        octaves = np.maximum(np.log2(abs(values)) - LOWEST_OCTAVE, 0)
    return np.diff(np.sign(values) * np.round(octaves * levels), axis=0, prepend=0).T.astype("<i4")


def restored(differences, levels):
    codes = differences.T.cumsum(axis=0)
    return np.sign(codes) * 2.0 ** (abs(codes) / levels + LOWEST_OCTAVE)


def pack(logdir, file):
    store = Store.open(logdir)
    run = store.read(np.arange(len(store.steps)), np.arange(len(store.rows)))
    count = np.maximum(run[f.COUNT], 1)
    coarse = {
        "count": run[f.COUNT],
        "nonzero": 1 - run[f.ZEROS] / count,
        "mean_square": run[f.SQUARES] / count,
        "mean": np.where(count <= FEW, run[f.SUM] / count, 0),
        "repeats": run[f.REPEAT_SQUARES] / np.maximum(run[f.SQUARES], 1e-300),
        "max": run[f.MAX],
        "negmin": run[f.NEGMIN],
    }
    arrays = {}
    for name, values in coarse.items():
        codes = np.ascontiguousarray(rounded(values, LEVELS_PER_OCTAVE[name]))
        # Small differences compress best with their sign in the lowest bit, byte by byte.
        arrays[name] = ((codes << 1) ^ (codes >> 31))[..., None].view(np.uint8).transpose(2, 0, 1)
    arrays |= {field.name: run[field].T for field in EXACT}
    about = {"rows": store.rows, "alerts": [alert.as_dict() for alert in store.alerts]}
    arrays |= {"steps": store.steps, "unclipped": run.unclipped_norms.astype(np.float32)}
    buffer = io.BytesIO()
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    np.savez(buffer, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays)
    file.write_bytes(lzma.compress(buffer.getvalue()))


def unpack(file, logdir):
    arrays = dict(np.load(io.BytesIO(lzma.decompress(file.read_bytes()))))
    about = json.loads(arrays["about"].tobytes())
    rows = tuple(Row(*row[:3], tuple(row[3]), *row[4:]) for row in about["rows"])
    alerts = [from_record(Alert, alert) for alert in about["alerts"]]
    run = _selection(arrays, len(rows))

    tags, fields = Tags(rows, np.arange(len(rows)), ()), f.scalar_fields(moments=False)
    is_gradient = np.array([row.kind == "weight_grad" for row in rows])
    logdir.mkdir(parents=True)
    layout, messages = RankGrid(1, 1, 1, 1, ((0,),)), Messages(strict=True)
    writer = RunWriter(Folder(logdir), "0" * 12, layout, messages, moments=False)
    for place, step in enumerate(arrays["steps"].tolist()):
        values = RowValues.without_vectors(run.table_at(place, fields, is_gradient))
        of_step = [alert for alert in alerts if alert.step == step]
        writer.write(step, 0.0, tags, np.zeros(len(rows), bool), values, of_step)
    writer.close(step)


def _selection(arrays, rows):
    coarse = {}
    for name, levels in LEVELS_PER_OCTAVE.items():
        codes = np.ascontiguousarray(arrays[name].transpose(1, 2, 0)).view("<i4")[..., 0]
        coarse[name] = restored((codes >> 1) ^ -(codes & 1), levels)
    count = coarse["count"].round()
    squares = coarse["mean_square"] * count
    columns = {field: arrays[field.name].T for field in EXACT} | {
        f.COUNT: count,
        f.ZEROS: ((1 - coarse["nonzero"]) * count).round(),
        f.SQUARES: squares,
        f.SUM: np.where(count <= FEW, coarse["mean"] * count, np.sqrt(squares)),
        f.REPEAT_SQUARES: coarse["repeats"] * squares,
        f.MAX: coarse["max"],
        f.NEGMIN: coarse["negmin"],
    }
    run = Selection(len(count), rows)
    run.unclipped_norms[:] = arrays["unclipped"]
    by_number = {field.stored: column for field, column in columns.items()}
    for step in range(len(count)):
        of_step = [
            by_number[n][step] if n in by_number else None for n in range(max(by_number) + 1)
        ]
        run.fill(step, rows, of_step, np.arange(rows))
    return run
