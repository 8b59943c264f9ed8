"""Follows a schema's references: pointers, anchors and `$id`. Nothing is fetched."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT202012

from gateway.constraints.ebnf import UnenforceableError

_BASE = "https://schema.invalid/root"
# `referencing` raises all of these for a schema that is not of the draft that it was told.
_NOT_FOUND = (Unresolvable, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class _Place:
    pointer: str
    resources: tuple[Any, ...]
    """The root, and each object with an id of its own from there to this one."""


class References:
    """The objects of one schema are told apart by identity, as the JSON parser made them."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._places: dict[int, _Place] = {}
        self._dynamic_anchors: Counter[str] = Counter()
        for each, place in _objects(source, _Place("#", (source,))):
            self._places[id(each)] = place
            for keyword in each.keys() & {"$dynamicAnchor", "$recursiveAnchor"}:
                self._dynamic_anchors[str(each[keyword])] += 1

    def follow(self, user: dict[str, Any], keyword: str) -> tuple[Any, str]:
        """The schema that the keyword refers to, and its pointer from the root."""
        reference = user[keyword]
        anchor = {"$dynamicRef": reference.rpartition("#")[2], "$recursiveRef": "True"}.get(keyword)
        if anchor and self._dynamic_anchors[anchor] > 1:
            raise UnenforceableError("several anchors have its name, so its meaning may change")
        for found in self._targets(reference, self._places[id(user)].resources):
            place = self._places.get(id(found))
            return found, place.pointer if place else f"{reference} ({found!s:.40})"
        raise UnenforceableError(f"this schema has nothing at {reference[:200]}")

    def _targets(self, reference: str, resources: tuple[Any, ...]) -> Iterator[Any]:
        """What the reference may mean, the likeliest first. Real schemas mix their drafts."""
        if reference == "#" or reference.startswith("#/"):
            for resource in reversed(resources):
                with suppress(*_NOT_FOUND):
                    yield _at(resource, reference)
            return
        draft: Specification[Any]
        for draft in (DRAFT202012, DRAFT7, DRAFT4):
            with suppress(*_NOT_FOUND):
                registry = Registry().with_resource(_BASE, draft.create_resource(self._source))
                resolver = registry.resolver(_BASE)
                for resource in resources:
                    resolver = resolver.in_subresource(draft.create_resource(resource))
                yield resolver.lookup(reference).contents


def _at(value: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        value = value[int(key) if isinstance(value, list) else key]
    return value


def _objects(value: Any, place: _Place) -> Iterator[tuple[dict[str, Any], _Place]]:
    """Each object within the value, and its place."""
    resources = place.resources
    if isinstance(value, dict):
        name = value.get("$id", value.get("id"))
        if isinstance(name, str) and name[:1] not in "#" and value is not resources[0]:
            resources += (value,)
        yield value, _Place(place.pointer, resources)
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            step = str(key).replace("~", "~0").replace("/", "~1")
            yield from _objects(member, _Place(f"{place.pointer}/{step}", resources))
