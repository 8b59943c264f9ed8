"""Refuses, before a reply starts, a request with a tool whose schema can't be enforced.

Each schema's grammar is written and thrown away, which costs far less than compiling it. The
verdict is kept by schema, so a set of tools that has changed pays only for what is new.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

from backends.tickets import current_ticket
from gateway.constraints.compiler import ConstraintCompiler
from gateway.tools.formats import NATIVE_FORMATS, CallFormat
from gateway.tools.grammars import schema_faults
from schemas.errors import InvalidRequestError

SCREENING_SECONDS = 0.5
"""The CPU time for a set's new schemas. Those that it doesn't reach are checked when called."""

# A tenant, a format and a digest. No verdict depends on the model.
_Key = tuple[str, int, bytes]
_faults: LRUCache[_Key, str | None] = LRUCache(2**15)
_passed_sets: LRUCache[_Key, bool] = LRUCache(2**10)


async def screen(
    constraints: ConstraintCompiler, shape: CallFormat, parameters: Mapping[str, Any]
) -> None:
    """Raises for a function whose parameters no grammar can hold a model to."""
    place = NATIVE_FORMATS.index(shape)
    if _passed_sets.get(set_key := _key(place, to_json(parameters))):
        return
    written = {name: to_json(schema) for name, schema in parameters.items()}
    unseen: dict[_Key, str] = {}
    # Short schemas first, so that the time covers as many as it can.
    for name in sorted(written, key=lambda name: len(written[name])):
        if (key := _key(place, written[name])) not in _faults:
            unseen.setdefault(key, name)
        elif fault := _faults[key]:
            raise refusal(name, fault)
    if schemas := [parameters[name] for name in unseen.values()]:
        try:
            faults = await constraints.run(schema_faults, place, schemas, SCREENING_SECONDS)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"`tools`: {error}", param="tools") from error
        _faults.update(zip(unseen, faults, strict=False))
        for name, fault in zip(unseen.values(), faults, strict=False):
            if fault:
                raise refusal(name, fault)
    _passed_sets[set_key] = True


def refusal(name: str, fault: object) -> InvalidRequestError:
    """The error for a function whose schema can't be enforced."""
    return InvalidRequestError(f"`tools`: in the parameters of `{name}`, {fault}", param="tools")


def _key(place: int, written: bytes) -> _Key:
    return current_ticket().tenant, place, hashlib.sha256(written).digest()
