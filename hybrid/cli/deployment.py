"""Connects one planned model to what serves it: supervisors, the disk cache, learners and the front."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from backends.engine.runtime import Runtime
from backends.launch import engine_process, templates
from backends.launch.disk_cache import DiskCache
from backends.measure.served import Finished, learning_is_on
from backends.supervision.recovery import Recovery
from backends.supervision.supervisor import Supervisor, stop_all
from hybrid.cli import cache
from hybrid.cli.model_list import Entry
from hybrid.cli.serve_options import ModelOptions
from hybrid.front.journal import Journal
from hybrid.planning.acceptance import AcceptanceLearner
from hybrid.planning.fallback import plan_without
from hybrid.planning.joint import Wanted, joint_of_one, plan_alone, plan_within
from hybrid.planning.learning import RateLearner
from hybrid.planning.retiming import Retimer
from hybrid.planning.steps import Replanner
from planner.common.console import say
from planner.plan.joint import Claim, Part
from planner.plan.record import Plan

if TYPE_CHECKING:
    from hybrid.front.scheduling.catalogue import Registration
    from hybrid.front.scheduling.service import Edition


class Deployment:
    def __init__(
        self, entry: Entry, wanted: Wanted, part: Part, runtime: Runtime, among_others: bool
    ) -> None:
        """Among others, `runtime` has this model's share of the machine."""
        assert part.plan
        self.name, self._among_others = wanted.name, among_others
        self._journal = Journal(wanted.name if among_others else None)
        self._journal.learners.add(AcceptanceLearner())
        self._journal.learners.add(self._learn)
        self._supervisors: list[Supervisor] = []
        self._early = False
        self._retimer: Retimer | None = None
        self._working: Callable[[], bool] = lambda: True
        self._set_up(entry, wanted, part.plan, runtime, part.claim_bytes)

    def _set_up(self, entry: Entry, wanted: Wanted, plan: Plan, runtime: Runtime, claim: Claim) -> None:
        """From here on, whatever loads the model or plans it again reads the files that are held."""
        options, files, template = entry.serving, entry.files, entry.serving.template()
        files.seal()
        model, request = files.linked_model(wanted.model), files.linked_request(wanted.request)
        if not (model.has_chat_template or model.embeds or template):
            say(
                f"{model.name} has no chat template, so chat routes assume ChatML. Pass --chat-template FILE."
            )
        can_save = runtime.selection.engine.has_hooks and not model.embeds
        store = None if not can_save else cache.store_of(options.disk_cache, options.disk_cache_dir)
        disk = DiskCache(store, model.long_rope, self._journal.event) if store else None
        self._entry, self._model, self._runtime, self._claim = entry, model, runtime, claim
        template = templates.mended(template, model.files[0])
        self._options = engine_process.Options(self.name, template, options.verbose, disk, files)
        self._learner = None
        if learning_is_on() and runtime.selection.engine.has_hooks:
            self._learner = RateLearner(runtime, wanted.model, wanted.request, plan, self._journal.event)
        plan = files.linked_plan(plan)
        replanner = Replanner(runtime, model, request, plan)
        replans = (None, None) if options.exit_if_degraded else (replanner, partial(plan_without, replanner))
        self._recoveries = [Recovery(copy, runtime, replanner.spare(copy), *replans) for copy in plan.copies]

    def _reread(self) -> "Edition":
        self._entry.files.wait_until_quiet()
        entry, wanted = self._entry.read()
        if self._among_others:
            runtime = self._runtime
            plan, claim = plan_within(wanted, runtime)
        else:
            plan, runtime = plan_alone(wanted)
            claim = joint_of_one(wanted, plan, runtime, {}).models[0].claim_bytes
        self._set_up(entry, wanted, plan, runtime, claim)
        self.retime_unless(self._working)
        return self._edition()

    def _has_fallen_back(self) -> bool:
        return any(recovery.without for recovery in self._recoveries)

    def _learn(self, finished: Finished) -> None:
        """The learner's rates are those of the code that the model was planned with."""
        if self._learner and not self._has_fallen_back():
            self._learner(finished)

    @staticmethod
    def check(options: ModelOptions) -> None:
        options.template()
        options.idle_s()
        cache.store_of(options.disk_cache, options.disk_cache_dir)

    def start_early(self) -> None:
        """Before the front is there to ask for it."""
        for supervisor in self._next_supervisors():
            supervisor.start()
        self._early = True

    def _next_supervisors(self) -> list[Supervisor]:
        """Each time that the model is loaded, it has new ones."""
        if not self._early:
            self._supervisors = [Supervisor(x, self._options, self._journal.event) for x in self._recoveries]
        self._early = False
        return self._supervisors

    def stop(self) -> None:
        stop_all(self._supervisors)

    def close(self) -> None:
        """For a model that leaves a running server."""
        self.stop()
        if self._retimer:
            self._retimer.stop()
        self._entry.files.close()
        self._journal.close()

    def registration(self) -> "Registration":
        from hybrid.front.scheduling.catalogue import Registration
        from hybrid.front.scheduling.service import Service

        entry, service = self._entry, Service(self.name, self._edition(), self._reread, self._journal)
        return Registration(service, entry.aliases, entry.serving.idle_s())

    def _edition(self) -> "Edition":
        from hybrid.front.scheduling.dispatcher import Dispatcher
        from hybrid.front.scheduling.service import Edition

        entry, learner = self._entry, self._learner
        return Edition(
            self._model,
            entry.files,
            entry.defaults.over(entry.authors),
            self._claim,
            self._options.disk,
            lambda: Dispatcher(self._next_supervisors(), entry.serving.max_queue),
            lambda: learner.status if learner and not self._has_fallen_back() else None,
        )

    def retime_unless(self, working: Callable[[], bool]) -> None:
        self._working = working
        if self._retimer:
            self._retimer.stop()
        if self._learner:
            self._retimer = Retimer(self._learner, working)
            self._retimer.start()
