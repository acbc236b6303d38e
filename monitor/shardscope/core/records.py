"""The codec for records: it turns typed values into JSON and back, by their annotations.

A record is a NamedTuple or a dataclass. Its fields may be numbers, strings, enums, other records,
sequences, sets and mappings of these, and ``X | None``. Decoding checks every value, and builds
nothing but the annotated types, so no data can run code.

Between ranks a record is the list of its fields, since all ranks run one release. In a stored run
it is an object with named fields, which :func:`from_record` reads.

The decoder takes a whole column of values at a time, such as one field of 200,000 records, so that
most of its loops run in C.
"""

from __future__ import annotations

import base64
import collections.abc
import dataclasses
import enum
import functools
import itertools
import json
import sys
import types
import typing
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

Shared = Annotated[T, "shared"]
"""A value that many ranks send alike. Equal ones are parsed once, and become one object."""
Packed = Annotated[T, "packed"]
"""A tuple of ranks, or of equally long tuples of them. It is short for any number of ranks."""
Interned = Annotated[str, "interned"]
"""A string that many records repeat, and that is kept in memory once."""

PutShared = Callable[[bytes], str]
GetShared = Callable[[str], bytes]
"""Where :data:`Shared` values travel apart from their records, these swap one for a reference, and
back. By default a value's text is its own reference."""


class RecordError(ValueError):
    """Data does not fit the annotations. The message names the field and the value."""


def encode(value: T, annotation: type[T], put: PutShared = bytes.decode) -> bytes:
    content = _with_marks_applied(value, annotation, put)
    return json.dumps(content, separators=(",", ":"), default=_as_json).encode()


def decode(message: bytes, annotation: type[T], get: GetShared = str.encode) -> T:
    column = _parse([message], annotation.__name__)
    del message  # The text of a long list is not kept beside its values.
    value: T = _Reader(get).read(column, annotation, annotation.__name__)[0]
    return value


def decode_all(
    messages: Iterable[bytes], annotation: type[T], get: GetShared = str.encode
) -> list[T]:
    """Decode many ranks' messages together, so that their :data:`Shared` values are shared."""
    where = annotation.__name__
    return list(_Reader(get).read(_parse(messages, where), annotation, where))


def from_record(cls: type[T], content: object) -> T:
    """Read a stored JSON object. Unknown keys are ignored, so that later releases may add some."""
    record: T = _Reader(None).read([content], cls, cls.__name__)[0]
    return record


def pack_ranks(ranks: Sequence[Any]) -> str:
    """Compress the differences of the ranks, which mostly come in regular strides.

    One pass of zlib stops at a thousandth, which would still grow with the number of ranks.
    """
    array = np.array(ranks, "<i4")
    group_size = array.shape[1] if array.ndim == 2 else 0
    strides = np.diff(array.ravel(), prepend=0).astype("<i4")
    compressed = zlib.compress(zlib.compress(strides.tobytes()))
    return f"{group_size}:{base64.b64encode(compressed).decode()}"


def unpack_ranks(packed: str) -> tuple[Any, ...]:
    group_size, text = packed.split(":")
    strides = np.frombuffer(zlib.decompress(zlib.decompress(base64.b64decode(text))), "<i4")
    ranks = np.cumsum(strides)
    if group_size == "0":
        return tuple(ranks.tolist())
    return tuple(map(tuple, ranks.reshape(-1, int(group_size)).tolist()))


class _Shape(NamedTuple):
    """An annotation, taken apart."""

    form: str
    cls: Any = None
    """The class that a decoded value has."""
    parts: tuple[Any, ...] = ()
    """The annotations inside it. A record has one for each field."""
    fields: tuple[str, ...] = ()


@functools.cache
def _shape_of(annotation: Any) -> _Shape:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return _Shape("any")
    if annotation in (bool, int, float, str):
        return _Shape("plain", annotation)
    if origin is Annotated:
        return _Shape(args[1], parts=args[:1])
    if origin in (typing.Union, types.UnionType) and args[1:] == (types.NoneType,):
        return _Shape("optional", parts=args[:1])
    if origin in (dict, collections.abc.Mapping) and args[0] in (int, str):
        return _Shape("mapping", dict, args)
    if origin in (list, frozenset):
        return _Shape("sequence", origin, args)
    if origin is collections.abc.Sequence or (origin is tuple and args[1:] == (...,)):
        return _Shape("sequence", tuple, args[:1])
    if isinstance(annotation, enum.EnumMeta):
        return _Shape("enum", annotation)
    if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
        hints = typing.get_type_hints(annotation, include_extras=True)
        return _Shape("record", annotation, tuple(hints.values()), tuple(hints))
    raise TypeError(f"a record cannot hold a {annotation}")


@functools.cache
def _has_marks(annotation: Any) -> bool:
    shape = _shape_of(annotation)
    return shape.form in ("shared", "packed") or any(map(_has_marks, shape.parts))


def _with_marks_applied(value: Any, annotation: Any, put: PutShared) -> Any:
    """Replace each shared or packed part of a value by its string. ``json`` does the rest."""
    if value is None or not _has_marks(annotation):
        return value
    form, _, parts, fields = _shape_of(annotation)
    if form == "shared":
        return put(encode(value, parts[0], put))
    if form == "packed":
        return pack_ranks(value)
    if form == "record":
        items = [getattr(value, field) for field in fields]
        return list(map(_with_marks_applied, items, parts, itertools.repeat(put)))
    if form == "mapping":
        return {key: _with_marks_applied(item, parts[1], put) for key, item in value.items()}
    if form == "sequence":
        return [_with_marks_applied(item, parts[0], put) for item in value]
    return _with_marks_applied(value, parts[0], put)


def _as_json(value: Any) -> list[Any]:
    if isinstance(value, frozenset):
        return sorted(value)  # So that equal sets have one text on all ranks.
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _parse(messages: Iterable[bytes], where: str) -> list[Any]:
    try:
        return [json.loads(message) for message in messages]
    except ValueError as error:
        raise RecordError(f"{where} is not JSON: {error}") from error


def _require(column: Sequence[Any], where: str, *allowed: type) -> None:
    if not set(map(type, column)).issubset(allowed):
        misfit = next(value for value in column if type(value) not in allowed)
        raise RecordError(f"{where} is {misfit!r:.80}, not of the type {allowed[0].__name__}")


class _Reader:
    """Turns a column of parsed JSON values into values of one annotation.

    Each form of annotation has a method ``_read_<form>``. ``where`` names the column in errors.
    """

    def __init__(self, get: GetShared | None) -> None:
        """``get`` is None for a stored run, in which nothing is shared, packed or interned."""
        self._get = get

    def read(self, column: Sequence[Any], annotation: Any, where: str) -> Sequence[Any]:
        shape = _shape_of(annotation)
        if not column or shape.form == "any":
            return column
        if self._get is None and shape.form in ("shared", "packed", "interned"):
            return self.read(column, shape.parts[0], where)
        try:
            values: Sequence[Any] = getattr(self, f"_read_{shape.form}")(column, shape, where)
        except RecordError:
            raise
        except (ValueError, TypeError, OverflowError, zlib.error) as error:
            raise RecordError(f"{where} does not fit: {error}") from error
        return values

    def _read_plain(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        if shape.cls is float:
            _require(column, where, float, int)
            return list(map(float, column))
        _require(column, where, shape.cls)
        return column

    def _read_enum(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        return list(map(functools.cache(shape.cls), column))

    def _read_optional(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        given = [value for value in column if value is not None]
        values = iter(self.read(given, shape.parts[0], where))
        return [None if value is None else next(values) for value in column]

    def _read_sequence(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        _require(column, where, list)
        all_items = list(itertools.chain.from_iterable(column))
        items = self.read(all_items, shape.parts[0], where)
        if items is all_items:
            return list(map(shape.cls, column))
        remaining = iter(items)
        return [shape.cls(itertools.islice(remaining, len(value))) for value in column]

    def _read_mapping(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        _require(column, where, dict)
        key_type, item_type = shape.parts  # JSON's keys are strings, even for numbers.
        all_items = [item for value in column for item in value.values()]
        remaining = iter(self.read(all_items, item_type, where))
        return [dict(zip(map(key_type, value), remaining, strict=False)) for value in column]

    def _read_record(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        if self._get is None:
            _require(column, where, dict)
            return [self._stored_record(value, shape, where) for value in column]
        _require(column, where, list)
        if set(map(len, column)) != {len(shape.fields)}:
            raise RecordError(f"{where} does not have the fields {', '.join(shape.fields)}")
        by_field: list[Sequence[Any]] = list(zip(*column, strict=True))
        # The parsed JSON is larger than the result, so each part is freed once it has been used.
        for value in column:
            value.clear()
        for index, field in enumerate(shape.fields):
            by_field[index] = self.read(by_field[index], shape.parts[index], f"{where}.{field}")
        if issubclass(shape.cls, tuple):  # This skips a NamedTuple's slow constructor.
            return list(
                map(tuple.__new__, itertools.repeat(shape.cls), zip(*by_field, strict=True))
            )
        return list(map(shape.cls, *by_field))

    def _stored_record(self, content: dict[str, Any], shape: _Shape, where: str) -> Any:
        given = {}
        for field, annotation in zip(shape.fields, shape.parts, strict=True):
            if field in content:
                [given[field]] = self.read([content[field]], annotation, f"{where}.{field}")
        return shape.cls(**given)

    def _read_shared(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        assert self._get is not None
        _require(column, where, str)
        references = dict.fromkeys(column)
        values = self.read(_parse(map(self._get, references), where), shape.parts[0], where)
        value_of = dict(zip(references, values, strict=True))
        return [value_of[reference] for reference in column]

    def _read_packed(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        _require(column, where, str)
        return list(map(functools.cache(unpack_ranks), column))  # All members of a group name it.

    def _read_interned(self, column: Sequence[Any], shape: _Shape, where: str) -> Sequence[Any]:
        return list(map(sys.intern, column))
