"""The options that say how a model is placed, and how commands take groups of options."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from backends.engine.convert import require_right_scores
from backends.remote.client import address_of
from hybrid import models
from hybrid.cli.reading import Reading, reading_of
from hybrid.models.found import Found
from hybrid.planning import choosing
from planner.common.errors import HybridError
from planner.common.units import parse_size
from planner.model.adapter import read_adapter
from planner.model.drafter import DRAFTER_KINDS
from planner.model.engine_facts import MAX_DEVICES
from planner.model.facts import Model, read_model, require_projector
from planner.plan.placement import StrategyName
from planner.plan.record import KvType, RopeScaling, Speculation
from planner.plan.request import Request
from planner.plan.workload import parse_workload
from planner.search.drafters import mismatch
from planner.search.settings import MAX_SLOTS

if TYPE_CHECKING:
    from hybrid.models.offers import Offers

MAX_BATCH = 2**16
T = TypeVar("T")
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def option(help: str, **more: Any) -> Any:
    return typer.Option(help=help, case_sensitive=False, **more)


def entries(listing: str) -> tuple[str, ...]:
    return tuple(entry.strip().lower() for entry in listing.split(",") if entry.strip())


def caps(listings: list[str] | None) -> dict[str, int]:
    return dict(_cap(entry) for listing in listings or () for entry in entries(listing))


def addresses(listing: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(address_of, entries(listing))))


def _cap(entry: str) -> tuple[str, int]:
    device, equals, size = entry.partition("=")
    if not equals:
        raise HybridError(f"--memory {entry} is not DEVICE=SIZE.", "Write it like --memory cpu:0=600MiB.")
    return device.strip(), parse_size(size)


def shares(listing: str) -> tuple[float, ...]:
    try:
        values: Sequence[float] = [float(entry) for entry in entries(listing)]
    except ValueError:
        values = [math.nan]
    if values and not (min(values) >= 0 and 0 < sum(values) < math.inf):
        raise HybridError(f"--split {listing} is not a list of shares.", "Write it like --split 3,1.")
    return tuple(values)


Workers = Annotated[
    str,
    typer.Option(metavar="HOST:PORT,...", help="Add the devices of `hybrid worker` there."),
    Reading(addresses, "listing"),
]


@dataclass(frozen=True)
class PlacementOptions:
    model: Annotated[
        str,
        typer.Argument(help="A GGUF file, a folder, or a Hugging Face OWNER/NAME[:QUANT]."),
        Reading(form="name or path", into=None),
    ] = ""
    auto: Annotated[
        bool, typer.Option("--auto", help="Choose the placement. This is the default."), Reading(into=None)
    ] = False
    strategy: Annotated[StrategyName | None, option("Consider only this strategy.")] = None
    devices: Annotated[
        str, option("Use these devices, in this order.", metavar="cuda:0,cpu:0"), Reading(entries, "listing")
    ] = ""
    split: Annotated[
        str,
        option("Each device's share of the layers, tensors or experts.", metavar="3,1"),
        Reading(shares, "listing"),
    ] = ""
    lead: Annotated[
        str,
        option("In an overlay, the devices for all but the experts.", metavar="DEVICES"),
        Reading(entries, "listing"),
    ] = ""
    lead_strategy: Annotated[
        Literal["pp", "tp"] | None, option("How several lead devices divide their part.")
    ] = None
    experts: Annotated[Literal["spread", "layers"] | None, option("How an overlay divides experts.")] = None
    expert_cache: Annotated[
        str | None,
        option("A cache of host experts on the lead card.", metavar="SIZE"),
        Reading(parse_size, into="expert_cache_bytes"),
    ] = None
    move_experts: Annotated[bool, option("Let who computes an expert change while serving.")] = True
    context_parallel: Annotated[
        int | None,
        option("Divide the KV cache by position among this many devices.", min=1, max=MAX_DEVICES - 1),
    ] = None
    workload: Annotated[
        str,
        option("What to be fastest at.", metavar="agent|chat|batch|PROMPT,OUTPUT,USERS[,CACHED%]"),
        Reading(parse_workload, "listing"),
    ] = "agent"
    cpu_domains: Annotated[int | None, option("Divide the CPU into this many devices.", min=1)] = None
    pin: Annotated[bool, typer.Option("--pin", help="Run even a lone CPU as a pinned domain.")] = False
    memory: Annotated[
        list[str] | None, option("Cap a device. Repeatable.", metavar="cpu:0=600MiB"), Reading(caps)
    ] = None
    isolate: Annotated[
        str,
        option("Run these devices in processes of their own.", metavar="DEVICES"),
        Reading(entries, "listing"),
    ] = ""
    workers: Workers = ""
    replicas: Annotated[int | None, option("Independent copies of the model.", min=1, max=64)] = None
    ctx: Annotated[
        int | None, option("Tokens of context for one request.", min=64), Reading(into="context")
    ] = None
    rope_scaling: Annotated[RopeScaling | None, option("How --ctx may exceed the trained length.")] = None
    rope_scale: Annotated[float | None, option("YaRN's scale. Default: the least that reaches --ctx.")] = None
    parallel: Annotated[
        int | None, option("Requests served at once.", min=1, max=MAX_SLOTS), Reading(into="slots")
    ] = None
    kv_pool: Annotated[
        int | None,
        option("Tokens of KV cache that all requests share. 0: each has its own.", min=0, max=2**30),
    ] = None
    kv_type: Annotated[KvType | None, option("Type of the KV cache.")] = None
    flash_attn: Annotated[bool | None, option("Flash attention."), Reading(into="flash_attention")] = None
    pack: Annotated[
        bool | None, option("Interleave weights on a CPU for its packed kernels."), Reading(into="packed")
    ] = None
    kernels: Annotated[bool, option("Use hybrid's CPU kernels, or only the engine's.")] = True
    from_disk: Annotated[
        bool | None, option("Read weights from the disk as they are needed. Default: if nothing else fits.")
    ] = None
    batch: Annotated[int | None, option("Tokens in a batch.", min=32, max=MAX_BATCH)] = None
    micro_batch: Annotated[int | None, option("Tokens computed at once.", min=1, max=MAX_BATCH)] = None
    speculate: Annotated[Speculation | None, option("How to draft tokens."), Reading(into="speculation")] = (
        None
    )
    draft: Annotated[
        str | None,
        option("A small model or a trained drafter to draft with.", metavar="MODEL"),
        Reading(form="name or path", into=None),
    ] = None
    draft_tokens: Annotated[int | None, option("Tokens to draft at a time.", min=1, max=16)] = None
    draft_floor: Annotated[
        float | None, option("End a draft before a token less probable than this.", min=0, max=1)
    ] = None
    draft_vocabulary: Annotated[
        int | None, option("On a CPU, draft from only the first so many tokens.", min=256, max=2**24)
    ] = None
    mmproj: Annotated[
        str | None,
        option("The projector, for images. Default: the model's own.", metavar="MODEL"),
        Reading(form="name or path", into=None),
    ] = None
    vision: Annotated[bool, option("Load the projector that comes with a model."), Reading(into=None)] = True
    lora: Annotated[
        list[str] | None,
        option("Apply this LoRA adapter. Repeatable.", metavar="FILE"),
        Reading(form="path", into=None),
    ] = None
    embeddings: Annotated[bool, typer.Option("--embeddings", help="Give embeddings from any model.")] = False

    def as_arguments(self) -> Iterator[str]:
        """As they would be typed, without MODEL."""
        for field in fields(self)[1:]:
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if isinstance(value, bool) and value != field.default:
                yield f"--{name}" if value else f"--no-{name}"
            elif value != field.default:
                yield from (f"--{name}={each}" for each in (value if isinstance(value, list) else [value]))

    def load(self) -> tuple[Model, Request]:
        return self.load_found()[1:]

    def load_found(
        self, found: Found | None = None, hold: Callable[[Path], Path] = lambda path: path
    ) -> tuple[Found, Model, Request]:
        """Reads the options first, since reading the models may mean downloading them.

        Each file goes through `hold` before it is read.
        """
        if not self.model:
            raise HybridError(
                "MODEL is missing.", "Give a GGUF file, a folder, or a Hugging Face OWNER/NAME[:QUANT]."
            )
        request = self.request()
        found = found or models.find(self.model, pick=self.pick)
        model = read_model(hold(found.file))
        require_right_scores(model)
        projector = models.resolve(self.mmproj, projector=True) if self.mmproj else None
        if projector:
            require_projector(hold(projector))
        elif self.vision and not (model.embeds or self.embeddings):
            projector = hold(own) if (own := found.own_projector(model)) else None
        request = self._with_draft(request, found, model, hold)
        adapters = tuple(
            read_adapter(hold(Path(file).expanduser().absolute()), model) for file in self.lora or ()
        )
        return found, model, replace(request, projector=projector, adapters=adapters)

    def _with_draft(
        self, request: Request, found: Found, model: Model, hold: Callable[[Path], Path]
    ) -> Request:
        if self.draft:
            return replace(request, draft=read_model(hold(models.resolve(self.draft))))
        if request.speculation in DRAFTER_KINDS:
            file = models.drafter(self.model, found, request.speculation)
            return replace(request, draft=read_model(hold(file)) if file else None)
        if request.speculation or request.draft_vocabulary or request.draft_floor:
            return request
        for file in filter(None, map(found.drafter, DRAFTER_KINDS)):
            with suppress(HybridError):  # it is only an offer
                if (draft := read_model(file)).drafter and not mismatch(model, draft):
                    return replace(request, draft=read_model(hold(file)), draft_was_found=True)
        return request

    def pick(self, offers: "Offers") -> str:
        request = choosing.with_projector(self.request(), offers, self.vision)
        return choosing.pick(offers, request, choosing.this_machine().machine)

    @property
    def needs_files(self) -> bool:
        """The model's headers are not enough to plan with these options."""
        return bool(self.draft or self.mmproj or self.lora or self.workers or self.speculate in DRAFTER_KINDS)

    def request(self) -> Request:
        values = {}
        for field in fields(self):
            reading, value = reading_of(field.type), getattr(self, field.name)
            if reading.into is not None and value is not None:
                values[reading.into or field.name] = reading.parse(value)
        request = Request(**values)
        if not (self.lead or self.lead_strategy or self.experts or request.expert_cache_bytes):
            return request
        if self.strategy not in (None, "overlay"):
            raise HybridError(f"--lead, --experts and --expert-cache are for overlay, not {self.strategy}.")
        return replace(request, strategy="overlay")


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Where a command takes a dataclass, its fields become options.

    One that takes `models` has that argument in place of MODEL.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, each in own.items()
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [each])
        if parameter.name != "model" or "models" not in own
    ]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        filled = {name: group_of(group, values) for name, group in groups.items()}
        command(**filled, **{name: values[name] for name in own if name not in groups})

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def group_of(group: Callable[..., T], values: Mapping[str, Any]) -> T:
    return group(**{name: values[name] for name in inspect.signature(group).parameters if name in values})
