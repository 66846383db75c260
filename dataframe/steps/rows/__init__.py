"""Steps that select and order rows."""

from feedframe.dataframe.steps.rows import (
    concat,
    filter,
    join,
    map_classes,
    repeat,
    sample,
    shard,
    shuffle,
    sort,
    split,
    take,
)


class RowStepMixin:
    shuffle = shuffle.shuffle
    filter = filter.filter
    map_classes = map_classes.map_classes
    take = take.take
    sort = sort.sort
    join = join.join
    split = split.split
    sample = sample.sample
    concat = concat.concat
    repeat = repeat.repeat
    shard = shard.shard
