"""Write and read the files of kept inputs. They have a folder of their own, and can be deleted."""

from __future__ import annotations

import re

from shardscope.core import inputs
from shardscope.core.inputs import KeptInputs
from shardscope.core.report import Alert
from shardscope.storage import names
from shardscope.storage.files import Folder, Span

_FILE_NAME = re.compile(r"[0-9a-f]+-[0-9a-z-]+\.npz")
_NOT_ASKED_FOR = (
    "that takes watch(keep_inputs=True), and an alert of nonfinite or spike, or one that names a"
    " microbatch"
)


def write_inputs(run: Folder, name: str, data: bytes) -> None:
    folder = run.child(names.INPUTS_FOLDER)
    folder.create(with_parents=False)
    folder.write(name, data)


def read_inputs(run: Folder, alert: Alert) -> KeptInputs:
    """The inputs of an alert's microbatch, or the reason why there are none."""
    name, folder = alert.inputs_file, run.child(names.INPUTS_FOLDER)
    if name is None:
        return inputs.none_because(_NOT_ASKED_FOR)
    if not (_FILE_NAME.fullmatch(name) and folder.has(name)):
        return inputs.none_because(
            f"{folder.label} has no {name}. It was deleted, or its rank could not write there"
        )
    try:
        [data] = folder.read([Span(name, 0, inputs.FILE_BYTES)])
        return inputs.unpack(data)
    except (OSError, ValueError) as error:
        return inputs.none_because(f"{name} in {folder.label} cannot be read ({error})")
