"""Formats a plan as text."""

from collections.abc import Iterator

from feedframe.dataframe.output.explain_gpu import describe_gpu_rendering
from feedframe.dataframe.plan.logical_plan import Plan, Step
from feedframe.dataframe.plan.node import Node, collect_dependencies
from feedframe.dataframe.plan.planner import ExecutionPlan, build_execution_plan
from feedframe.dataframe.plan.process_partition import find_process_groups
from feedframe.dataframe.plan.step_recording import BranchingStep


def format_summary(plan: Plan) -> str:
    unit = "batches" if plan.is_batched else "rows"
    return f"DataFrame({plan.order.length:,} {unit}: {', '.join(plan.columns)})"


def format_plan(plan: Plan) -> str:
    execution_plan = build_execution_plan(plan)
    required_nodes = execution_plan.required_nodes
    lines = [format_summary(plan)]
    for step_number, step in enumerate(plan.steps, 1):
        note = "  [random]" if step.is_random else ""
        if step_number > 1 and step.nodes and required_nodes.isdisjoint(step.nodes):  # The source is never pruned.
            note = "  [pruned: nothing uses its result]"
        lines.append(f"{step_number:>3}. {step.call}{note}")
        lines += _describe_branches(step, indent=7)
    if plan.rewrites:
        lines.append(f"Rewrites: {', '.join(plan.rewrites)}")
    lines.append(f"Execution: {', '.join(_describe_execution(execution_plan))}")
    if plan.options.processes and (step_names := _find_main_process_steps(plan, execution_plan)):
        lines.append(f"In the main process: {', '.join(step_names)}")
    for chain in _find_fused_chains(plan, required_nodes):
        lines.append(f"Fused, except where a step needs pixels: {' + '.join(chain)}")
    lines += dict.fromkeys(describe_gpu_rendering(collect_dependencies(execution_plan.outputs)))
    return "\n".join(lines)


def _describe_branches(step: Step, indent: int) -> Iterator[str]:
    for index, steps in enumerate(step.branches if isinstance(step, BranchingStep) else ()):
        yield f"{'':{indent}}branch {index}: {' + '.join(inner_step.call for inner_step in steps) or 'unchanged'}"
        for inner_step in steps:
            yield from _describe_branches(inner_step, indent + 2)


def _describe_execution(execution_plan: ExecutionPlan) -> Iterator[str]:
    if find_process_groups(execution_plan):
        yield f"processes={execution_plan.options.processes}"
    if execution_plan.thread_count:
        yield f"workers={execution_plan.thread_count}, prefetch={execution_plan.prefetch_depth}"
    else:
        yield "on the calling thread"
    yield f"initial chunk size {execution_plan.get_chunk_rows({}):,}"
    if execution_plan.is_coalescing:
        yield "small batches coalesced"
    for gpu in sorted(set(map(str, execution_plan.pinned_outputs.values()))):
        yield f"batches pinned for {gpu}"


def _find_main_process_steps(plan: Plan, execution_plan: ExecutionPlan) -> list[str]:
    worker_nodes = collect_dependencies(node for group in find_process_groups(execution_plan) for node in group)
    main_nodes = execution_plan.required_nodes - {node for node in worker_nodes if not node.hints.buffers_blocks}
    return [step.name for step in plan.steps if not main_nodes.isdisjoint(step.nodes)]


def _find_fused_chains(plan: Plan, required_nodes: frozenset[Node]) -> list[list[str]]:
    """Return the step names of each maximal chain of nodes that extend one recipe."""
    step_by_node = {node: step for step in reversed(plan.steps) for node in step.nodes}
    fusible_nodes = [node for step in plan.steps for node in step.nodes if node in required_nodes and node.is_fusible]
    chains: dict[Node, list[Node]] = {}
    for node in dict.fromkeys(fusible_nodes):
        predecessor = _find_predecessor(node, chains)
        chains[node] = [*(chains[predecessor] if predecessor else ()), node]
    inner_nodes = {node for chain in chains.values() for node in chain[:-1]}
    maximal_chains = [chain for last_node, chain in chains.items() if last_node not in inner_nodes and len(chain) > 1]
    return [[step_by_node[node].name for node in chain] for chain in maximal_chains]


def _find_predecessor(node: Node, chains: dict[Node, list[Node]]) -> Node | None:
    """Return the key of `chains` whose recipe `node` extends. A step can consist of several nodes."""
    for input_node in (*node.inputs, *node.indirect_inputs):
        if input_node in chains:
            return input_node
        if input_node.is_fusible and (predecessor := _find_predecessor(input_node, chains)):
            return predecessor
    return None
