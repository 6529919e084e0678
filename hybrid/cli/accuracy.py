"""`hybrid eval`, and the options that it shares with `hybrid certify --eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from hybrid.cli.examine import Key, Name, Url
from hybrid.cli.options import entries, option, with_option_groups
from hybrid.evaluate.accuracy.item import Selection, SuiteName
from planner.common.errors import HybridError
from planner.common.files import write_whole

SUITES = get_args(SuiteName)
DEFAULT_SAMPLE = 100


@dataclass(frozen=True)
class AccuracyOptions:
    suites: Annotated[str, option("Which accuracy suites to run.", metavar="NAMES")] = ",".join(SUITES)
    sample: Annotated[int | None, option(f"Items of each suite. Default: {DEFAULT_SAMPLE}.", min=1)] = None
    whole: Annotated[bool, typer.Option("--whole", help="Every item of each suite.")] = False
    seed: Annotated[int, option("Chooses the sample, and RULER's items.")] = 0
    length: Annotated[
        int | None, option("Tokens in a RULER item. Default: 16,384, or what fits.", min=640, max=2**22)
    ] = None
    thinking_tokens: Annotated[int, option("Let the model think, with so many more tokens.", min=0)] = 0
    ifeval_data: Annotated[Path | None, option("IFEval's items, in place of a download.")] = None

    def selection(self) -> Selection:
        names = tuple(dict.fromkeys(entries(self.suites)))
        if not names or not {*names} <= {*SUITES}:
            raise HybridError(f"--suites {self.suites} is not a list of {', '.join(SUITES)}.")
        if self.whole and self.sample:
            raise HybridError("--whole and --sample contradict each other.")
        sample = None if self.whole else self.sample or DEFAULT_SAMPLE
        suites = cast(tuple[SuiteName, ...], names)
        return Selection(suites, sample, self.seed, self.length, self.thinking_tokens, self.ifeval_data)


@with_option_groups
def evaluate(
    url: Url,
    accuracy: AccuracyOptions,
    reference: Annotated[
        str | None, typer.Option(metavar="URL", help="Compare with this server, on the same items.")
    ] = None,
    api_key: Key = None,
    model: Name = None,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Items to ask at once.")] = 1,
    out: Annotated[Path, typer.Option(help="The file for each item's result.")] = Path("accuracy.json"),
) -> None:
    """Score a server on instruction following, function calling and long-context retrieval."""
    from hybrid.evaluate.accuracy import run
    from hybrid.evaluate.client import Client

    selection = accuracy.selection()
    if out.name == "accuracy.json" and out.with_name("certificate.json").exists():
        raise HybridError(
            f"{out} belongs to a certificate, and is never overwritten.", "Choose another --out."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    client, other = Client(url, api_key, model), Client(reference) if reference else None
    for each in filter(None, (client, other)):
        each.wait_until_ready()
    exam = run.prepare(selection, client)
    found = exam.marked(
        client.model, exam.answers(client, parallel), exam.answers(other, parallel) if other else None
    )
    print(*run.lines(found), sep="\n")
    write_whole(out, found.model_dump_json())
    raise typer.Exit(1 if any(score.is_worse for score in found.scores.values()) else 0)
