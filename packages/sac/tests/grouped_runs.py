"""Put a model into groups of a chosen size, and see how many rows its blocks get."""

import torch

from leantrain_sac import BlockPlan, Plan, RowGroups


def in_groups(holder, blocks, rows, policy=None, **options):
    groups = RowGroups(type(holder).__name__, 0, rows, **options)
    Plan((BlockPlan(policy),) * len(blocks), row_groups=(groups,)).apply(blocks)


def rows_seen_by(module, dim=0):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[dim]))
    return seen


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    model.zero_grad()
    return loss.detach(), gradients


def in_batch_negatives(first, second):
    """No row's share of this loss can be computed without the others."""
    return torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))
