"""Follows a schema's references: pointers, anchors and `$id`. Nothing is fetched."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7, DRAFT202012, specification_with

from gateway.constraints.ebnf import UnenforceableError

_BASE = "https://schema.invalid/root"


class References:
    """The objects of one schema are told apart by identity, as the JSON parser made them."""

    def __init__(self, source: Any) -> None:
        self._pointers: dict[int, str] = {}
        self._resolvers: dict[int, Any] = {}
        self._dynamic_anchors: Counter[str] = Counter()
        objects = list(_objects(source, "#", None))
        # The newest draft can't read the older form of a tuple.
        is_old = any(isinstance(each.get("items"), list) for each, _, _ in objects)
        dialect = source.get("$schema") if isinstance(source, dict) else None
        draft: Specification[Any] = specification_with(
            str(dialect), default=DRAFT7 if is_old else DRAFT202012
        )
        root = Registry().with_resource(_BASE, draft.create_resource(source)).resolver(_BASE)
        for each, pointer, parent in objects:
            resolver = root if parent is None else self._resolvers[id(parent)]
            # In an object that is no schema, such as `properties`, these keys hold something else.
            if all(isinstance(each.get(key, ""), str) for key in ("$id", "id")):
                resolver = resolver.in_subresource(draft.create_resource(each))
            self._pointers[id(each)], self._resolvers[id(each)] = pointer, resolver
            for keyword in each.keys() & {"$dynamicAnchor", "$recursiveAnchor"}:
                self._dynamic_anchors[str(each[keyword])] += 1

    def follow(self, user: dict[str, Any], keyword: str) -> tuple[Any, str]:
        """The schema that the keyword refers to, and its pointer from the root."""
        reference = user[keyword]
        anchor = {"$dynamicRef": reference.rpartition("#")[2], "$recursiveRef": "True"}.get(keyword)
        if anchor and self._dynamic_anchors[anchor] > 1:
            raise UnenforceableError("several anchors have its name, so its meaning may change")
        try:
            found = self._resolvers[id(user)].lookup(reference).contents
        except Unresolvable, ValueError:
            raise UnenforceableError(f"this schema has nothing at {reference[:200]}") from None
        return found, self._pointers.get(id(found), f"{reference} ({found!s:.40})")


def _objects(value: Any, pointer: str, parent: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each object within the value, with its pointer and the object that holds it."""
    if isinstance(value, dict):
        yield value, pointer, parent
        for key, member in value.items():
            step = key.replace("~", "~0").replace("/", "~1")
            yield from _objects(member, f"{pointer}/{step}", value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _objects(item, f"{pointer}/{index}", parent)
