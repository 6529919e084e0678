"""Times a running server's CPUs again while neither it nor the machine has work.

A card is left for the next start, since the plan may have taken the memory that timing it needs.
"""

import threading
import time
from collections.abc import Callable

from backends.measure import calibration
from hybrid.planning.learning import RateLearner
from planner.common.errors import HybridError
from planner.common.units import GIB
from planner.hardware.device import Device
from planner.pricing.rates import keys_for
from planner.search.devices import host_capacity

QUIET_S, LOOK_EVERY_S = 30, 1
REST_S = 1800  # between timings, on a machine whose speed keeps changing
LEAST_SPARE_BYTES = GIB


class Retimer:
    def __init__(self, learner: RateLearner, working: Callable[[], bool]) -> None:
        """`working` tells whether the server has a request, or is loading the model."""
        self.learner, self.working, self._stopped = learner, working, False
        copies = learner.whole.copies
        self._held_bytes = sum(copy.host.usage.total + copy.host.prompt_cache_bytes for copy in copies)
        self._held_bytes += sum(
            each.bytes for copy in copies for each in copy.devices if each.id.is_local_cpu
        )

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.learner.in_doubt.set()

    def _run(self) -> None:
        try:
            while self.learner.in_doubt.wait() and not self._stopped:
                if self.when_quiet():
                    time.sleep(REST_S)
        except (HybridError, OSError) as error:
            self.learner.report(f"The rates will not be timed again before the next start: {error}")

    def when_quiet(self) -> bool:
        """Waits for quiet, times what is due, and has the plan reviewed. True if there was a whole timing."""
        learner = self.learner
        while not self._stays(lambda: not self.working()):
            pass
        if self._stopped:
            return False
        learner.in_doubt.clear()
        cpus = [device for device in learner.due() if device.is_cpu]
        spare_bytes = host_capacity(learner.runtime.machine) - self._held_bytes
        timed = bool(cpus) and spare_bytes >= LEAST_SPARE_BYTES
        if timed and not self._time(cpus):
            learner.in_doubt.set()
            return False
        learner.review()
        return timed

    def _time(self, cpus: list[Device]) -> bool:
        learner, stopped = self.learner, threading.Event()
        busy = [calibration.watch_load(device) for device in cpus]
        if not self._stays(lambda: not self.working()) or any(was_busy() for was_busy in busy):
            return False

        def interrupted() -> bool:
            if self.working():
                stopped.set()
            return stopped.is_set()

        keys = {device.sort: keys_for(learner.model, device.layouts) for device in cpus}
        kernels = learner.request.kernels
        calibration.time_here(learner.runtime, cpus, keys, kernels, interrupted, self._held_bytes)
        if any(device.is_cpu for device in learner.due()):
            learner.in_doubt.set()
        return not stopped.is_set()

    @staticmethod
    def _stays(condition: Callable[[], bool]) -> bool:
        for _ in range(QUIET_S // LOOK_EVERY_S):
            time.sleep(LOOK_EVERY_S)
            if not condition():
                return False
        return True
