"""Operations that compose other steps."""

from feedframe.dataframe.steps.composition import multi_view, random_choice
from feedframe.dataframe.steps.images import bind_annotations


class CompositionStepMixin:
    one_of = random_choice.one_of
    random_apply = random_choice.random_apply
    multi_view = multi_view.multi_view
    with_images = bind_annotations.with_images
