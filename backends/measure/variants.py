"""Finds the variant of our CPU kernels that is fastest on this processor."""

from collections.abc import Sequence
from itertools import groupby
from math import sqrt
from statistics import median

from backends.engine import probe
from backends.engine.runtime import Runtime
from backends.launch import plugin
from backends.launch.variants import Variant
from planner.hardware.device import Device
from planner.pricing.noise import SURE, deviation

LIMIT_S = 20
LEAST_GAIN = 0.02  # for a setting to replace the defaults, however steady the rounds are


def time_variants(runtime: Runtime, device: Device, pool_bytes: int) -> Variant:
    view = runtime.view([device.id])
    with plugin.for_probe(view.engine, [device], ["kernels"]) as env:
        arguments = ("Timing the kernels", "variants", str(pool_bytes), device.id)
        return fastest(probe.ask(view.engine, {**view.env, **env}, *arguments, limit_s=LIMIT_S))


def fastest(rows: Sequence[Sequence[str]]) -> Variant:
    """Each row has a trial, a setting, and its seconds in each round. A trial's defaults come first."""
    chosen = {}
    for _, trial in groupby(rows, key=lambda row: row[0]):
        rounds = {setting: [float(seconds) for seconds in times] for _, setting, *times in trial}
        defaults = next(iter(rounds))
        ratios = {
            setting: [own / usual for own, usual in zip(times, rounds[defaults], strict=True)]
            for setting, times in rounds.items()
        }
        gains = {setting: median(own) for setting, own in ratios.items() if _surely_faster(own)}
        for choice in min(gains, key=gains.__getitem__, default=defaults).split():
            name, value = choice.split("=")
            chosen[name] = int(value)
    return chosen


def _surely_faster(ratios: Sequence[float]) -> bool:
    error = deviation(ratios, median(ratios)) / sqrt(len(ratios))
    return 1 - median(ratios) > max(LEAST_GAIN, SURE * error)
