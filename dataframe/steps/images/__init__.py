"""Operations on images and their annotations."""

from feedframe.dataframe.steps.images import (
    bind_annotations,
    color,
    copy_paste,
    crop_and_affine,
    degradation,
    mix,
    mixup_or_cutmix,
    normalize,
    rand_augment,
    random_jitter,
    read,
    resize,
    ssd_crops,
    tone,
    viewpoint,
)


class ImageStepMixin:
    read_image = read.read_image
    read_mask = read.read_mask
    with_boxes = bind_annotations.with_boxes
    with_keypoints = bind_annotations.with_keypoints
    with_masks = bind_annotations.with_masks
    letterbox = resize.letterbox
    resize = resize.resize
    center_crop = crop_and_affine.center_crop
    random_crop = crop_and_affine.random_crop
    random_resized_crop = crop_and_affine.random_resized_crop
    random_flip = crop_and_affine.random_flip
    random_affine = crop_and_affine.random_affine
    random_perspective = viewpoint.random_perspective
    random_rotate90 = viewpoint.random_rotate90
    random_zoom_out = ssd_crops.random_zoom_out
    random_iou_crop = ssd_crops.random_iou_crop
    color_jitter = color.color_jitter
    random_hsv = color.random_hsv
    random_grayscale = color.random_grayscale
    random_solarize = tone.random_solarize
    random_posterize = tone.random_posterize
    random_gamma = tone.random_gamma
    random_noise = degradation.random_noise
    random_jpeg = degradation.random_jpeg
    random_blur = color.random_blur
    random_erase = color.random_erase
    normalize = normalize.normalize
    random_jitter = random_jitter.random_jitter
    trivial_augment = rand_augment.trivial_augment
    rand_augment = rand_augment.rand_augment
    mosaic = mix.mosaic
    mixup = mix.mixup
    cutmix = mix.cutmix
    copy_paste = copy_paste.copy_paste
    mixup_or_cutmix = mixup_or_cutmix.mixup_or_cutmix
