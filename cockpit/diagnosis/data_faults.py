"""When data is off scale, and when it leaks. Diagnosis and preflight both judge by these."""

# Pixels in 0..255 have a root mean square of 80 or more, and after two divisions at most 0.004.
_LARGE, _SMALL = 20.0, 0.01


def off_scale(rms: float, std: float, low: float, high: float) -> str | None:
    """Whether a column, or a whole tensor, is far too "large" or too "small"."""
    if rms > _LARGE:
        return "large"
    # Sparse features have a small spread too, but their values are not small.
    return "small" if std < _SMALL and 0 < high - low < 10 * _SMALL else None
