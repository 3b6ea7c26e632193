"""Digests a graph of objects in linear time, with no recursion, the same way in every run.

What reaches no cycle is digested by value, from the leaves up. The rest is named by the way to it
from the root, which depends neither on addresses nor on the order of a set.
"""

from __future__ import annotations

import hashlib
import marshal
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unstuck._ipc.frozen import FLAT


class Contents(NamedTuple):
    label: Any  # plain data, as marshal takes it
    parts: Sequence[Any] = ()
    is_set: bool = False


def hashed(*words: Any) -> bytes:
    # Version 2 of marshal writes equal values alike, whether or not they are one object.
    return hashlib.sha256(marshal.dumps(words, 2)).digest()[:16]


class _Node:
    __slots__ = ("digest", "is_set", "links", "own", "place", "thing")

    def __init__(self, thing: object) -> None:
        # Holding the object keeps its id from being reused.
        self.thing = thing
        self.digest: bytes | None = None  # None if it reaches a cycle
        self.own = b""  # the digest of all but its links
        self.links: Sequence[_Node] = ()  # the parts that reach a cycle
        self.place = 0
        self.is_set = False


class GraphDigest:
    def __init__(self, root: object, contents_of: Callable[[Any], Contents]) -> None:
        self._nodes: dict[int, _Node] = {}
        self.is_exact = True  # false if some members of a set could not be told apart
        self._walk(root, contents_of)
        top = self._nodes[id(root)]
        self.value = top.digest or self._by_places(top)

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._nodes

    def _walk(self, root: object, contents_of: Callable[[Any], Contents]) -> None:
        nodes = self._nodes
        stack: list[tuple[_Node, Contents, Iterator[Any]]] = []

        def enter(thing: object) -> None:
            node = nodes[id(thing)] = _Node(thing)
            label, parts, is_set = contents = contents_of(thing)
            if FLAT.issuperset(map(type, parts)):
                node.digest = _hashed_parts(label, parts, is_set)
            else:
                stack.append((node, contents, iter(parts)))

        enter(root)
        while stack:
            node, contents, rest = stack[-1]
            for part in rest:
                if id(part) not in nodes and type(part) not in FLAT:
                    enter(part)
                    break
            else:
                stack.pop()
                self._finish(node, *contents)

    def _finish(self, node: _Node, label: Any, parts: Sequence[Any], is_set: bool) -> None:
        words: list[Any] = []
        links = []
        for part, inner in zip(parts, map(self._nodes.get, map(id, parts)), strict=True):
            if inner is None or type(part) in FLAT:
                words.append(part)
            elif inner.digest:
                words.append((inner.digest,))
            else:
                links.append(inner)
                if not is_set:
                    words.append(())
        own = _hashed_parts(label, words, is_set)
        if links:
            node.own, node.links, node.is_set = own, links, is_set
        else:
            node.digest = own

    def _by_places(self, top: _Node) -> bytes:
        top.place, level, placed = 1, [top], [top]
        while level:
            ways: defaultdict[_Node, list[tuple[int, int]]] = defaultdict(list)
            for node in level:
                for slot, link in enumerate(node.links):
                    if not link.place:
                        ways[link].append((node.place, -1 if node.is_set else slot))
            for node, found in ways.items():
                node.place = int.from_bytes(hashed(node.own, sorted(found)), "big")
            level = list(ways)
            placed += level
        self.is_exact = len({node.place for node in placed}) == len(placed)
        rows = []
        for node in placed:
            places = [link.place for link in node.links]
            rows.append(hashed(node.place, node.own, sum(places) if node.is_set else places))
        return hashed(sorted(rows))


def _hashed_parts(label: Any, words: Sequence[Any], is_set: bool) -> bytes:
    return hashed(label, sorted([marshal.dumps(w, 2) for w in words]) if is_set else list(words))
