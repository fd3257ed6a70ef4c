"""Run a step, and say what the blocks' policies did in it."""

import itertools
from collections.abc import Callable

import torch
from torch import nn

from .._eager.call_log import CallLog
from .._policy.decisions import Decision, PolicyReport, compiled_decisions
from .._rules import packet_name
from .apply import Blocks, list_blocks
from .block import attachment_of
from .trials import trials


def policy_report(model: nn.Module, blocks: Blocks, step: Callable[[], object]) -> PolicyReport:
    """Run a step, and list what each block saved and recomputed.

    Args:
        model: its gradients and buffers, and the random state, are left as they were.
        blocks: those that have a policy.
        step: runs forward and backward.

    Returns:
        A `PolicyReport`.

    Raises:
        ValueError: no policy acted in the step.
    """
    modules = list_blocks(blocks)
    attachments = {index: a for index, a in enumerate(map(attachment_of, modules)) if a is not None}
    if not attachments:
        raise ValueError("These blocks have no policy. Call apply_policy or Plan.apply first.")
    logs: dict[int, CallLog] = {}

    def logger(index: int) -> Callable[[], CallLog]:
        parameters = itertools.chain(modules[index].parameters(), model.parameters())
        device = next((parameter.device for parameter in parameters), torch.device("cpu"))
        return lambda: logs.update({index: CallLog(device)}) or logs[index]

    try:
        for index, attachment in attachments.items():
            attachment.new_log = logger(index)
        with trials(model, step) as reset:
            reset()
            step()
    finally:
        for attachment in attachments.values():
            attachment.new_log = None
    found = {index: compiled_decisions.get(attachment.key) for index, attachment in attachments.items()}
    found |= {index: _decisions(log) for index, log in logs.items()}
    if all(decisions is None for decisions in found.values()):
        raise ValueError(
            "No policy acted in this step. It must call the blocks with gradients enabled, and a custom "
            "backend must use partition_fn=leantrain_sac.partition."
        )
    return PolicyReport({index: decisions for index, decisions in found.items() if decisions is not None})


def _decisions(log: CallLog) -> list[Decision]:
    graph = log.graph({})
    usage = graph.simulate({index for index, verdict in enumerate(log.verdicts) if not verdict.saves})
    decisions = []
    for index, (operation, verdict) in enumerate(zip(graph.operations, log.verdicts, strict=True)):
        saved = index not in usage.replayed
        size = sum(graph.sizes[value] for value in operation.makes if not saved or value in usage.kept)
        if size:
            decisions.append(
                Decision(operation.module, packet_name(operation.op), saved, size, verdict.reason)
            )
    return decisions
