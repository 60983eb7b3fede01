"""The size to suggest for a worker whose peak is known."""

import math

_HEADROOM = 1.15
_STEP_MB = 16


def memory_for_peak_mb(peak_mb: int) -> int:
    return math.ceil(peak_mb * _HEADROOM / _STEP_MB) * _STEP_MB
