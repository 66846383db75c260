"""An in-memory frame that declares a block layout, as the sharded sources do."""

from dataclasses import replace

import numpy as np

from feedframe.dataframe import DataFrame
from feedframe.dataframe.plan.block_layout import BlockLayout


def create_block_frame(row_counts, blocks_per_shard=4, row_bytes=100, first_id=0, seed=0, **layout_options):
    """Return a frame with a block for each of `row_counts`, and the columns `id`, `block` and `shard`."""
    row_counts = np.array(row_counts, np.int64)
    blocks = np.arange(len(row_counts)).repeat(row_counts)
    columns = {"id": np.arange(len(blocks)) + first_id, "block": blocks, "shard": blocks // blocks_per_shard}
    plan = DataFrame(columns, seed=seed).plan
    shards = np.arange(len(row_counts)) // blocks_per_shard
    layout = BlockLayout(np.append(0, row_counts.cumsum()), row_counts * row_bytes, shards, **layout_options)
    return DataFrame.from_plan(replace(plan, order=replace(plan.order, source_layout=layout)))
