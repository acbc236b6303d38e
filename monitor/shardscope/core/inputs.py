"""The file in which ``keep_inputs=True`` stores the model's arguments of one microbatch.

It is an ``.npz`` of plain arrays, so reading it runs no code.
"""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.core.positions import Lead
from shardscope.core.records import from_record

MICROBATCH_BYTES: Final = 4 << 20
STEP_BYTES: Final = 32 << 20
"""The most that a rank keeps in memory, of one microbatch and of one step."""
DISK_BYTES: Final = 256 << 20
"""The most that one ``watch`` stores. Handled alerts may use half of it."""
MOST_ARGUMENTS: Final = 64
FILE_BYTES: Final = 5 * MICROBATCH_BYTES
"""The most that a file holds once it is decompressed. Float8 is widened fourfold."""

Arrays = dict[str, npt.NDArray[Any]]


class KeptInputs(NamedTuple):
    arrays: Arrays
    left_out: Mapping[str, str]
    """Why each further argument is missing. The name "" stands for all."""
    lead: Lead | None = None
    """What has picked this microbatch, if the alert's own tensor does not."""


@dataclasses.dataclass(frozen=True)
class _Contents:
    arguments: list[str]
    left_out: dict[str, str]
    lead: Lead | None = None


def none_because(reason: str) -> KeptInputs:
    return KeptInputs({}, {"": reason})


def pack(kept: KeptInputs) -> bytes:
    described = _Contents(list(kept.arrays), dict(kept.left_out), kept.lead)
    contents = json.dumps(dataclasses.asdict(described))
    file = io.BytesIO()
    np.savez_compressed(file, *kept.arrays.values(), contents=np.array(contents))
    return file.getvalue()


def unpack(data: bytes) -> KeptInputs:
    """Raises ``ValueError`` for a file that is damaged, or larger than any that is written."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > FILE_BYTES:
                raise ValueError(f"it holds more than the limit of {FILE_BYTES:,} bytes")
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            contents = from_record(_Contents, json.loads(file["contents"].item()))
            arrays = {name: file[f"arr_{place}"] for place, name in enumerate(contents.arguments)}
    except Exception as error:  # zipfile, zlib and numpy each have several kinds.
        raise ValueError(str(error)) from error
    return KeptInputs(arrays, contents.left_out, contents.lead)


def describe_left_out(kept: KeptInputs) -> list[str]:
    return [
        f"the input {name} was not kept: {reason}" if name else f"no inputs were kept: {reason}"
        for name, reason in kept.left_out.items()
    ]
