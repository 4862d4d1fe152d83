import pytest

from tests.harness import check_case
from tests.measuring.cases import CASES


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_matches_brute_force_and_leaves_training_alone(name):
    check_case(CASES[name])
