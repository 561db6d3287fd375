"""The settings of calibration. Users get the defaults; benchmarks vary them one at a time."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Recipe:
    smoothing: float = 0.16
    """A channel is multiplied by (its weights' mean square / its inputs') to this power.

    A quarter is best for the calibration inputs themselves, and less for other inputs.
    """
    feedback: bool = True
    """GPTQ, in place of rounding to nearest."""
    damping: float = 0.3
    """The weight of a featureless prior beside the inputs' second moment, given endless inputs."""
    scale_tries: int = 16
