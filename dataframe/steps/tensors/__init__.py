"""Operations on labels and sequences."""

from feedframe.dataframe.steps.tensors import encode, labels, pad, sequence_lengths


class TensorStepMixin:
    encode = encode.encode
    one_hot = labels.one_hot
    copy_scalar = labels.copy_scalar
    pad = pad.pad
    one_squared = sequence_lengths.one_squared
    truncate = sequence_lengths.truncate
