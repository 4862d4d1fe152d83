"""One case of each kind, without BackPACK. `.ci/older-torch` runs them on another release."""

import pytest

from tests.harness import check_case
from tests.measuring.cases import CASES

CORE = (
    *("sequential_with_adam", "cnn_with_dropout", "batch_norm_in_training", "self_attention"),
    *("tied_weights", "time_first", "l2_penalty", "hand_written", "siamese"),
    *("reentrant_checkpoint", "non_reentrant_checkpoint", "rms_norm"),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORE)
def test_matches_brute_force_and_leaves_training_alone(name):
    check_case(CASES[name], briefly=True)
