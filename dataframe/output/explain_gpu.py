"""Describes which steps of `batch(device=)` run on the GPU, and which on the CPU."""

from collections.abc import Iterator, Sequence

from feedframe.dataframe.plan.node import GpuBatchNode, GpuCacheNode, Node, NodeKind, collect_dependencies

# `Recipe` decides fusion per row, from parameters that explain() does not compute. These sets bound its decisions.
_POSITIONAL_STEPS = frozenset({"random_erase", "random_noise"})
_COLOR_STEPS = _POSITIONAL_STEPS.union(
    ["color_jitter", "normalize", "random_gamma", "random_grayscale", "random_hsv"],
    ["random_posterize", "random_solarize"],
)
_MATERIALIZING_STEPS = frozenset({"rand_augment", "random_jpeg", "trivial_augment"})
"""Steps that compute the pixels of some rows on the CPU themselves."""
_UNFILTERED_STEPS = frozenset({"center_crop", "random_crop", "random_flip"})
_BLENDING_STEPS = frozenset({"cutmix", "mixup", "mixup_or_cutmix"})
_RECIPE_KINDS = (NodeKind.RECIPE_TRANSFORM, NodeKind.RECIPE_CONVERSION)
_PIXEL_KINDS = (NodeKind.LAZY_IMAGE_READ, NodeKind.FILE_READ, NodeKind.MAP, NodeKind.RECIPE_TRANSFORM)


def describe_gpu_rendering(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield lines for the batch and cache nodes among `nodes` that use a GPU."""
    batch_nodes = [node for node in nodes if isinstance(node, GpuBatchNode)]
    for node in batch_nodes:
        if node.is_image:
            for source, steps in _trace_recipes(node.indirect_inputs[0]):
                yield from _describe_recipe(node, source, steps)
    for mirror in dict.fromkeys(node.mirror for node in nodes if isinstance(node, GpuCacheNode)):
        is_used = any(mirror in node.mirrors for node in batch_nodes)
        usage = f"up to {mirror.max_bytes / 1e6:,.0f} MB" if is_used else "unused, because batch has no device="
        yield f"Cache on {mirror.device}: {usage}"


def _trace_recipes(node: Node) -> list[tuple[Node, list[str]]]:
    """Return the node that starts the recipe of `node`, and the steps that extend it, for each part of a concat."""
    if node.kind is NodeKind.CONCAT:
        return [recipe for part in node.indirect_inputs for recipe in _trace_recipes(part)]
    if node.kind not in _RECIPE_KINDS:
        return [(node, [])]
    recipes = _trace_recipes((node.indirect_inputs or node.inputs)[0])
    if node.kind is NodeKind.RECIPE_CONVERSION:
        return recipes
    # One step can consist of several nodes.
    return [(source, steps if steps[-1:] == [node.label] else [*steps, node.label]) for source, steps in recipes]


def _describe_recipe(node: GpuBatchNode, source: Node, steps: list[str]) -> Iterator[str]:
    prefix, device = f"Column {node.column!r}", node.gpus[0]
    start = max((index for index, step in enumerate(steps) if step in _BLENDING_STEPS), default=0)
    if not node.is_stacked:
        start = len(steps)
    upstream = [step.label for step in reversed(collect_dependencies([source])) if step.kind in _PIXEL_KINDS]
    if cpu_steps := [*dict.fromkeys(upstream), *steps[:start]]:
        yield f"{prefix} on the CPU: {' + '.join(cpu_steps)}"
    if not node.is_stacked:
        return
    steps = steps[start:]
    yield f"{prefix} on {device}: {' + '.join([*steps, 'batch'])}"
    for index in reversed(range(len(steps))):
        if _may_need_pixels(steps[:index], steps[index]):
            affected = steps[: index + 1] if steps[index] in _MATERIALIZING_STEPS else steps[:index]
            yield f"{prefix} on the CPU in rows for which {steps[index]} needs pixels: {' + '.join(affected)}"
            break


def _may_need_pixels(earlier_steps: list[str], step: str) -> bool:
    if step in _COLOR_STEPS:
        return False
    if step == "random_flip":
        return not _POSITIONAL_STEPS.isdisjoint(earlier_steps)
    if step in _UNFILTERED_STEPS:
        return not _COLOR_STEPS.union(["rand_augment", "random_jitter", "trivial_augment"]).isdisjoint(earlier_steps)
    if step == "random_affine" and earlier_steps[-1:] == ["mosaic"]:
        return False
    return step in _MATERIALIZING_STEPS or not _UNFILTERED_STEPS.issuperset(earlier_steps)
