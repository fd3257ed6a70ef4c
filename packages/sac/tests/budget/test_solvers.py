"""The cut and the solver against brute force."""

import itertools
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leantrain_sac._budget.solver import Alternative, fastest, least_peaks
from leantrain_sac._cut import CutOperation, cheapest_recomputation

COSTS = st.none() | st.integers(0, 9) | st.integers(0, 9)


@st.composite
def graphs(draw):
    operations, values = [], 0
    for _ in range(draw(st.integers(1, 12))):
        reads = draw(st.lists(st.integers(0, values - 1), max_size=3)) if values else []
        makes = range(values, values := values + draw(st.integers(1, 2)))
        operations.append(CutOperation(reads, makes, draw(COSTS), forced=draw(st.integers(0, 9)) == 9))
    needed = draw(st.sets(st.integers(0, values - 1), min_size=1))
    return operations, [draw(COSTS) for _ in range(values)], needed


def cost_of(recomputed, operations, save_costs, needed):
    if any(operation.forced and index not in recomputed for index, operation in enumerate(operations)):
        return math.inf
    chosen = [operations[index] for index in recomputed]
    saved = needed.union(*(op.reads for op in chosen)).difference(*(op.makes for op in chosen))
    costs = [operation.cost for operation in chosen] + [save_costs[value] for value in saved]
    return math.inf if None in costs else sum(costs)


@settings(max_examples=150)
@given(graphs())
def test_the_cut_is_the_cheapest_and_recomputes_least(graph):
    indices = range(len(graph[0]))
    subsets = (subset for size in range(len(indices) + 1) for subset in itertools.combinations(indices, size))
    best = min(subsets, key=lambda subset: cost_of(subset, *graph))
    if cost_of(best, *graph) == math.inf:
        with pytest.raises(ValueError, match="neither recomputed nor saved"):
            cheapest_recomputation(*graph)
    else:
        assert cheapest_recomputation(*graph) == set(best)


@st.composite
def problems(draw):
    blocks = draw(st.integers(1, 12))

    def moves(start):
        spans = st.just(1) | st.integers(1, min(3, blocks - start))
        move = st.builds(Alternative, spans, st.integers(0, 30), st.integers(-3, 12), st.integers(0, 20))
        return draw(st.lists(move, min_size=1, max_size=2 if blocks > 7 else 4))

    return [moves(start) for start in range(blocks)], draw(st.integers(0, 80))


def all_choices(moves, start=0):
    if start == len(moves):
        yield []
        return
    for index, move in enumerate(moves[start]):
        yield from ([(start, index), *rest] for rest in all_choices(moves, start + move.span))


def peak_and_time(moves, choice):
    chosen = [moves[start][index] for start, index in choice]
    before = itertools.accumulate((move.kept for move in chosen), initial=0)
    return max(kept + move.peak for kept, move in zip(before, chosen, strict=False)), sum(
        m.time for m in chosen
    )


@settings(max_examples=150)
@given(problems())
def test_the_solver_is_feasible_and_optimal(problem):
    moves, budget = problem
    outcomes = [peak_and_time(moves, choice) for choice in all_choices(moves)]
    assert least_peaks(moves)[0] == min(outcomes)[0]
    times, choice = [time for peak, time in outcomes if peak <= budget], fastest(moves, budget)
    if times:
        peak, time = peak_and_time(moves, choice)
        assert choice in all_choices(moves)
        assert (peak <= budget, time) == (True, min(times))
    else:
        assert choice is None


def test_merging_many_partial_solutions_keeps_the_answer_within_the_budget_and_close_to_the_best():
    draw = random.Random(0)
    sizes = [draw.randint(10**5, 10**6) for _ in range(40)]
    moves = [[Alternative(1, 0, 0, size), Alternative(1, size, size, 0)] for size in sizes]
    peak, time = peak_and_time(moves, fastest(moves, budget := sum(sizes) // 2))
    assert peak <= budget
    assert time <= 1.01 * (sum(sizes) - budget)


FRONTIER = """
import torch
from leantrain_sac import plan
from leantrain_sac._eager.call_log import CallLog
from sac_models import stack, step_of

CallLog.timings = lambda log: [(signature, len(str(signature)) / 1e4) for signature in log._signatures]
model = stack(12, dropout=0.1)
for budget in ("200kB", "350kB"):
    print([entry.policy for entry in plan(model, model, step_of(model, torch.randn(64, 16)), budget).blocks])
"""


@pytest.mark.repeat
def test_plans_do_not_depend_on_the_hash_seed():
    def frontier(seed):
        options = {
            "cwd": Path(__file__).parents[1],
            "env": {**os.environ, "PYTHONHASHSEED": seed},
            "text": True,
        }
        return subprocess.check_output([sys.executable, "-c", FRONTIER], **options)

    assert "must_save" in (first := frontier("1"))
    assert first == frontier("2")
