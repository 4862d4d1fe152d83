"""Checks to run before training. `preflight` runs them all, and each is a function of its own."""

from cockpit.checks.preflight.baseline import check_baseline
from cockpit.checks.preflight.data_leakage import check_data_leakage
from cockpit.checks.preflight.devices import check_devices
from cockpit.checks.preflight.memorising import check_memorising
from cockpit.checks.preflight.mixing import check_sample_mixing
from cockpit.checks.preflight.range_test import RangeTest, lr_range_test
from cockpit.checks.preflight.rehearsal import check_training
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.run_all import Report, preflight
from cockpit.checks.preflight.scaling import check_missing_values, check_scaling
from cockpit.checks.preflight.target_leakage import check_target_leakage

__all__ = [
    "RangeTest",
    "Report",
    "Result",
    "check_baseline",
    "check_data_leakage",
    "check_devices",
    "check_memorising",
    "check_missing_values",
    "check_sample_mixing",
    "check_scaling",
    "check_target_leakage",
    "check_training",
    "lr_range_test",
    "preflight",
]
