"""Colours that colour-blind readers can tell apart, after Okabe and Ito, and Paul Tol."""

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#00876c"
PURPLE = "#aa4499"
SKY = "#56b4e9"
INK = "#22282f"
GREY = "#66707a"
SILVER = "#b4bcc4"
# Kept for what is not finite, off the axis, or inexact.
ALARM = "#c44e00"
# Kept for findings that are errors.
RED = "#b2182b"

CYCLE = (BLUE, ORANGE, GREEN, PURPLE, SKY, INK)
# From light to dark, so that heat maps also read in greyscale.
RAMP = ("#f3f6c8", "#a9dcb4", "#45b1b8", "#2479ae", "#27408b", "#121c4a")
