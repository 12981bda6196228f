"""Sums whose bits do not depend on who adds which terms."""

from __future__ import annotations

from typing import Any

from pmf_dask.models.protocol import add_sums

Nodes = dict[tuple[int, int], Any]  # sums, by their first term and their width


class TreeSum:
    """Adds numbered terms along one binary tree, so consecutive ones leave only a few nodes."""

    def __init__(self, terms: int) -> None:
        self.nodes: Nodes = {}
        self._terms = terms

    def add(self, term: int, value: Any) -> None:
        self.merge({(term, 1): value})

    def merge(self, nodes: Nodes) -> None:
        for (first, width), value in nodes.items():
            while width < self._terms:
                if (other := first ^ width) < self._terms:
                    if (other, width) not in self.nodes:
                        break
                    pair = self.nodes.pop((other, width)), value
                    value = add_sums(*(pair if other < first else pair[::-1]))
                first, width = first & ~width, 2 * width
            self.nodes[first, width] = value

    @property
    def is_whole(self) -> bool:
        return any(width >= self._terms for _, width in self.nodes)

    @property
    def total(self) -> Any:
        assert self.is_whole
        (total,) = self.nodes.values()
        return total
