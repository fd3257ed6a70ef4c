"""Budgets as people write them, and what "auto" finds on a machine."""

import pytest
import torch

from leantrain_sac import PolicyWarning, limit_memory
from leantrain_sac._limiting.budget import Budget, BudgetSpec
from leantrain_sac._memory.persistent import PersistentMemory
from sac_models import stack

MIB, GIB = 2**20, 2**30


def budget_of(text, device):
    budget = Budget(BudgetSpec.parse(text), PersistentMemory(torch.device(device)))
    budget.refresh()
    return budget


@pytest.mark.parametrize(
    "text", ["", "lots", "0%", "120%", "nan%", "-1GiB", "20 GiBs", 0, 0.8, True, None, [1]]
)
def test_a_malformed_budget_is_refused_by_name(text):
    with pytest.raises(ValueError, match=r"budget must be .* or 'auto'; got") as error:
        limit_memory(model := stack(), model, text)
    assert repr(text) in str(error.value)


FIRST = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 3 * GIB,
    "memory.stat": f"total_inactive_file {GIB}",
}
SECOND = {"memory.max": 8 * GIB, "memory.current": 3 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"}


@pytest.mark.parametrize(
    ("membership", "groups", "free", "total"),
    [
        ("0::/", {}, 40, 64),
        ("0::/jobs/7", {"jobs": SECOND, "jobs/7": SECOND | {"memory.max": "max"}}, 6, 8),
        ("4:cpu,cpuacct:/x\n3:memory:/outside/the/container", {"memory": FIRST}, 6, 8),
    ],
)
def test_control_groups_count(membership, groups, free, total, tmp_path, monkeypatch):
    files = {
        f"sys/fs/cgroup/{group}/{name}": text for group in groups for name, text in groups[group].items()
    }
    files["proc/meminfo"] = (
        f"MemTotal:  {64 * 2**20} kB\nActive(anon): 1 kB\nMemAvailable:  {40 * 2**20} kB\n"
    )
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("leantrain_sac._offloading.host._ROOT", tmp_path)

    def bytes_of(text):
        return budget_of(text, "cpu").size

    assert bytes_of("auto") == bytes_of("100%") == int(0.9 * free * GIB)
    assert bytes_of(" 25 %") == total * GIB // 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert bytes_of("25%") == total * GIB // 8


@pytest.mark.simulated
@pytest.mark.parametrize(("allowed", "usable"), [(1.0, 72), (0.5, 36)])
def test_an_accelerator_keeps_room_for_what_its_allocator_reserves(allowed, usable):
    torch.sim.limits[1].capacity = 80 * MIB
    torch.sim.set_per_process_memory_fraction(allowed, 1)
    torch.empty(10 * MIB, dtype=torch.uint8, device="sim:1")  # It stays in the cache, and so is not free.

    def bytes_of(text):
        return budget_of(text, "sim:1").size

    assert bytes_of("auto") == bytes_of("100%") == usable * MIB
    assert bytes_of("25%") == bytes_of("20MiB") == 20 * MIB
    with pytest.warns(PolicyWarning, match=f"keeps to {usable}.0 MiB"):
        assert bytes_of("80MiB") == usable * MIB
