import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="long runs of 100 steps, and every order")
