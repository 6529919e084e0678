"""Interleaved rounds, so that a machine's drift falls on every contender alike."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median

Figures = Mapping[str, float]
Samples = dict[str, dict[str, list[float]]]
"""By figure, then by contender: one value from each round."""


def interleave(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            for figure, value in contenders[name]().items():
                samples[figure][name].append(value)
    return samples


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def show(samples: Samples, baseline: str) -> None:
    """Medians with their range, and the median of each round's ratio to the baseline."""
    for figure, by_name in samples.items():
        print(figure)
        for name, values in by_name.items():
            ratio = ""
            if name != baseline and baseline in by_name:
                ratio = f"  x{median(a / b for a, b in zip(values, by_name[baseline], strict=True)):.3f}"
            print(f"  {name:<26}{spread(values)}{ratio}", flush=True)
