"""Stored runs: writing them as TensorBoard event files, and reading them back without torch.

A *record* is one item of a file: a step's table, a row list, or its alerts (``format.py``,
``events.py``). An *attempt* is what one ``watch`` has stored. An *entry* says where a record is;
the *index* stores entries, and a *catalog* has all entries of a folder. A *summary* has the
extremes of many steps, so that a long run can be drawn without reading its tables. A damaged record
is reported and skipped.

Writing begins at ``writer.py``, and reading at ``reader.py``. ``docs/internals/format.md`` has the
bytes.
"""
