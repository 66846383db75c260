"""Operations that group rows, and that copy batches to devices."""

from feedframe.dataframe.steps.batches import batch, combine_and_reduce, copy_to_gpu


class BatchStepMixin:
    map_batches = batch.map_batches
    batch = batch.batch
    combine = combine_and_reduce.combine
    reduce = combine_and_reduce.reduce
    copy_to_gpu = copy_to_gpu.copy_to_gpu
