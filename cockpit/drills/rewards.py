"""What each action earns. The best episode gets 1: 0.2 for looking, and 0.4 each for the rest."""

LOOK = 0.05
REPAIR = 0.4
RIGHT_DIAGNOSIS = 0.4

REPEAT = -0.02
BLIND_FIX = -0.1
FURTHER_FIX = -0.05
AGAINST_THE_EVIDENCE = -0.1
FUTILE_RESTART = -0.05
WRONG_DIAGNOSIS = -0.4


def repair_credit(subjects: int) -> float:
    """Shared out over everything that was touched, so that trying every fix does not pay."""
    return REPAIR / max(subjects, 1)
