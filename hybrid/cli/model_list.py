"""The models that a command is given, each with its options: from MODEL, --models-dir and --config."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import typer

from backends.launch.held_files import HeldFiles
from hybrid.cli.config import Config, Values, read_config
from hybrid.cli.options import PlacementOptions, caps, group_of
from hybrid.cli.serve_options import ModelOptions, RequestOptions, ServerOptions
from hybrid.front.conversation.defaults import Defaults
from hybrid.models import lookup
from hybrid.models.address import Address, parse_address
from hybrid.models.found import Found
from hybrid.planning import saved_plan
from hybrid.planning.joint import Wanted
from planner.common.errors import HybridError
from planner.model.facts import name_of
from planner.plan.joint import JointPlan, Part

# These options suit the models that they were given with, and not whatever is downloaded.
OF_NAMED_MODELS = (
    "alias",
    "plan_file",
    "draft",
    "mmproj",
    "lora",
    "chat_template",
    "embeddings",
    "keep_loaded",
)


@dataclass(frozen=True)
class Entry:
    name: str | None
    """None leaves it to the model's file."""
    placement: PlacementOptions
    serving: ModelOptions
    defaults: Defaults
    aliases: Mapping[str, Defaults] = field(default_factory=dict)
    found: Found | None = None
    authors: Defaults = field(default_factory=Defaults)
    """The defaults that come with the model, once it has been read."""
    files: HeldFiles = field(default_factory=HeldFiles)

    @property
    def first_name(self) -> str:
        """What it is called before it has been read."""
        return self.name or name_of(self.found.file if self.found else Path(self.placement.model))

    @property
    def key(self) -> str:
        """Tells it from the others of a list, also when the list is read again."""
        return self.name or (name_of(self.found.file) if self.found else self.placement.model)

    @property
    def wishes(self) -> tuple[object, ...]:
        return self.placement, self.serving, self.defaults, self.aliases, self.found and self.found.file

    def read(self) -> tuple["Entry", Wanted]:
        """Finds the model, which may mean downloading it, and opens its files."""
        file, files = self.serving.plan_file, HeldFiles()
        placement = replace(self.placement, vision=False) if file else self.placement
        found, model, request = placement.load_found(self.found, files.hold)
        saved = (file, saved_plan.load(file, model)) if file else None
        if saved:
            planned = saved[1].model
            for companion in filter(None, (planned.projector, planned.draft, *planned.adapters)):
                files.hold(companion)
            request = saved_plan.request_of(saved[1], model)
        name = self.name or model.name
        wanted = Wanted(name, model, request, self.serving.keep_loaded, saved)
        return replace(self, name=name, authors=Defaults(found.sampling()), files=files), wanted


@dataclass(frozen=True)
class ModelList:
    server: ServerOptions
    entries: Sequence[Entry]
    caps: Mapping[str, int]
    """For all models together."""
    shared: Values
    may_change: bool
    has_downloads: bool

    def entry_for(self, name: str | None, address: Address, found: Found | None) -> Entry:
        return _downloaded_entry(name, address, found, self.shared)

    def read(self) -> tuple[list[tuple[Entry, Wanted]], list[Part]]:
        """Those that can be read, and the others with their problems. A lone model's problem is raised."""
        read, unread = [], []
        for entry in self.entries:
            try:
                read.append(entry.read())
            except HybridError as error:
                if len(self.entries) == 1:
                    raise
                unread.append(Part(name=entry.first_name, problem=str(error), resident=False))
        names = [name for entry, wanted in read for name in (wanted.name, *entry.aliases)]
        names += [part.name for part in unread]
        counts = Counter(name.strip().lower() for name in names)
        if twice := [name for name in names if counts[name.strip().lower()] > 1]:
            raise HybridError(
                f"Two models are called {twice[0]}.", "Give them names of their own in --config."
            )
        if (default := self.server.default_model) and names and default.strip().lower() not in counts:
            raise HybridError(f"The default model {default} is not among {', '.join(names)}.")
        return read, unread


def with_unread(joint: JointPlan, unread: Sequence[Part]) -> JointPlan:
    """It is an error only if no model at all has a plan."""
    parts = (*joint.models, *unread)
    if parts and not any(part.plan for part in parts):
        raise HybridError("\n".join(["No model can be served.", *(f"{x.name}: {x.problem}" for x in parts)]))
    return joint.but(models=parts)


def model_list_of(
    context: typer.Context,
    models: Sequence[str],
    config_file: Path | None,
    *groups: Any,
    by_default: bool = False,
) -> ModelList:
    """A model's own table outranks the command line and the environment, and those the top of the file.

    With `by_default`, no models at all stand for the downloaded ones.
    """
    config = read_config(config_file) if config_file else Config()
    values = {name: value for group in groups for name, value in vars(group).items()}
    values["models_dir"] = [Path(each) for each in context.params["models_dir"] or ()]
    typed = {name: value for name, value in values.items() if _was_given(context, name)}
    shared = _over(typed, config.values)
    entries = [_entry(shared.get("alias"), shared | {"model": model}) for model in models]
    for name, table in config.models.items():
        # Its saved plan takes the place of the placement that the others share.
        base = {
            k: v
            for k, v in shared.items()
            if "plan_file" not in table.values or k not in vars(PlacementOptions())
        }
        aliases = {alias.strip(): _defaults(own) for alias, own in table.aliases.items()}
        entries.append(replace(_entry(name.strip(), _over(table.values, base)), aliases=aliases))
    entries += _in_folders(shared, entries)
    downloads = shared.get("downloads")
    if downloads is None:
        downloads = by_default and not (entries or shared.get("models_dir"))
    if not (entries or shared.get("models_dir")) and any(map(shared.get, OF_NAMED_MODELS)):
        entries = [_entry(None, shared)]  # it is refused, for lack of a MODEL
    entries += _downloads(shared, entries) if downloads and all(x.placement.model for x in entries) else []
    if single := [name for name in ("alias", "plan_file") if shared.get(name) and len(entries) > 1]:
        raise HybridError(
            f"--{single[0].removesuffix('_file')} is for one model.", "For several, use --config."
        )
    whole_devices = not shared.get("cpu_domains")
    joint_caps = {k: v for k, v in caps(shared.get("memory")).items() if whole_devices or "cpu" not in k}
    may_change = bool(config_file or shared.get("models_dir") or downloads)
    return ModelList(
        group_of(ServerOptions, shared), entries, joint_caps, shared, may_change, bool(downloads)
    )


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _over(upper: Values, lower: Values) -> Values:
    """Template variables add up, and any other option is replaced."""
    variables = [*(lower.get("template_arg") or ()), *(upper.get("template_arg") or ())]
    return lower | upper | {"template_arg": variables}


def _defaults(values: Values) -> Defaults:
    return group_of(RequestOptions, values).defaults()


def _entry(name: str | None, values: Values) -> Entry:
    placement, serving = group_of(PlacementOptions, values), group_of(ModelOptions, values)
    if serving.plan_file and placement != PlacementOptions(placement.model):
        raise HybridError(
            "--plan gives the whole placement, so it takes neither --auto nor placement options."
        )
    return Entry(name, placement, serving, _defaults(values))


def _downloaded_entry(name: str | None, address: Address, found: Found | None, shared: Values) -> Entry:
    values = {key: value for key, value in shared.items() if key not in OF_NAMED_MODELS}
    return replace(_entry(name, values | {"model": str(address)}), found=found)


def _downloads(shared: Values, named: Sequence[Entry]) -> list[Entry]:
    """Namesakes are told by their addresses."""
    given = (parse_address(entry.placement.model.strip()) for entry in named)
    taken = {own.file for address in given if address and (own := lookup.downloaded(address))}
    taken |= {Path(entry.placement.model).expanduser().absolute() for entry in named}
    found = {address: each for address, each in lookup.all_downloaded().items() if each.file not in taken}
    counts = Counter(name_of(each.file).lower() for each in found.values())
    counts.update(entry.first_name.lower() for entry in named)
    return [
        _downloaded_entry(
            str(address) if counts[name_of(each.file).lower()] > 1 else None, address, each, shared
        )
        for address, each in found.items()
    ]


def _in_folders(shared: Values, named: Sequence[Entry]) -> list[Entry]:
    """A file that is named elsewhere keeps that name and its options. Namesakes are told by their folders."""
    taken = {Path(entry.placement.model).expanduser().resolve() for entry in named}
    found = {
        each.file: each
        for folder in shared.get("models_dir", ())
        for each in lookup.in_folder(folder.expanduser())
    }
    files = [file for file in found if file.resolve() not in taken]
    counts = Counter(name_of(file).lower() for file in files)
    names = (
        f"{x.parent.name}/{name_of(x)}" if counts[name_of(x).lower()] > 1 else shared.get("alias")
        for x in files
    )
    return [
        replace(_entry(name, shared | {"model": str(file)}), found=found[file])
        for name, file in zip(names, files, strict=True)
    ]
