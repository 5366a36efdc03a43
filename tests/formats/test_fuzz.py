import pytest

from benchmarks.fuzz import TARGETS, Target, try_once


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_own_errors_come_out(name):
    for seed in range(400):
        try_once(TARGETS[name], seed)


def test_the_fuzzer_lets_a_fault_through():
    with pytest.raises(ZeroDivisionError):
        try_once(Target(lambda raw: 1 / 0, [{"a": 1}]), 0)
