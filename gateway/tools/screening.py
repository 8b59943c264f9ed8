"""Refuses, before a reply starts, a request with a tool whose schema can't be enforced.

Each schema's grammar is written and thrown away, which costs far less than compiling it. The
verdict is kept by schema, so a set of tools that has changed pays only for what is new.
"""

import hashlib
from collections.abc import Mapping
from itertools import batched
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

from backends.tickets import current_ticket
from gateway.constraints.compiler import ConstraintCompiler
from gateway.tools.formats import NATIVE_FORMATS, CallFormat
from gateway.tools.grammars import schema_faults
from schemas.errors import InvalidRequestError

# The sandbox limits the time of each call, and serves other requests between calls.
_BATCH = 32
_KEPT_VERDICTS = 2**15

# By tenant, format and the schema's digest. No verdict depends on the model.
_faults: LRUCache[tuple[str, int, bytes], str | None] = LRUCache(_KEPT_VERDICTS)


async def screen(
    constraints: ConstraintCompiler, shape: CallFormat, parameters: Mapping[str, Any]
) -> None:
    """Raises for a function whose parameters no grammar can hold a model to."""
    tenant, place = current_ticket().tenant, NATIVE_FORMATS.index(shape)
    unseen: dict[tuple[str, int, bytes], str] = {}
    for name, schema in parameters.items():
        key = tenant, place, hashlib.sha256(to_json(schema)).digest()
        if key not in _faults:
            unseen.setdefault(key, name)
        elif fault := _faults[key]:
            raise refusal(name, fault)
    for keys in batched(unseen, _BATCH, strict=False):
        try:
            schemas = [parameters[unseen[key]] for key in keys]
            faults = await constraints.run(schema_faults, place, schemas)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"`tools`: {error}", param="tools") from error
        _faults.update(zip(keys, faults, strict=True))
        for key, fault in zip(keys, faults, strict=True):
            if fault:
                raise refusal(unseen[key], fault)


def refusal(name: str, fault: object) -> InvalidRequestError:
    return InvalidRequestError(f"`tools`: in the parameters of `{name}`, {fault}", param="tools")
