"""`hybrid plan`"""

from hybrid import report
from hybrid.cli.placement import Json, Wishes, with_wishes
from hybrid.planning import plan_here


@with_wishes
def plan(wishes: Wishes, json: Json = False) -> None:
    """Show how a model would be placed, without loading it."""
    chosen, _ = plan_here(*wishes.load())
    print(chosen.model_dump_json(indent=2) if json else "\n".join(report.plan_lines(chosen)))
