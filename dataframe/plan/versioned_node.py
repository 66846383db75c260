"""A source column whose rows `cache` can validate without reading them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedframe.dataframe.plan.node import Node
from feedframe.dataframe.values.column_values import Indices


@dataclass(frozen=True, eq=False, kw_only=True)
class VersionedNode(Node):
    identity: bytes
    """Separates the caches of different datasets. It does not change with the content of the rows."""
    get_version_tokens: Callable[[Indices], Indices]
    """Returns, without I/O, an integer for each source row that changes whenever the row's value does."""


def concatenate_versions(node: Node, part_starts: Indices) -> Node:
    """Return `node`, which concatenates its `indirect_inputs`, with version tokens if all of those have them."""
    parts = [part for part in node.indirect_inputs if isinstance(part, VersionedNode)]
    if len(parts) < len(node.indirect_inputs):
        return node

    def get_version_tokens(rows: Indices) -> Indices:
        tokens, part_indices = np.empty_like(rows), part_starts.searchsorted(rows, side="right") - 1
        for index in np.unique(part_indices).tolist():
            is_in_part = part_indices == index
            tokens[is_in_part] = parts[index].get_version_tokens(rows[is_in_part] - part_starts[index])
        return tokens

    identity = b"".join(part.identity for part in parts)
    return VersionedNode(**vars(node), identity=identity, get_version_tokens=get_version_tokens)
