"""Turns what the user typed for MODEL into a GGUF file on disk."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from backends.engine import convert
from hybrid.models import downloads, elsewhere, files
from hybrid.models.address import Address, parse_address
from hybrid.models.found import Found
from planner.common.cache import cache_dir
from planner.common.console import say
from planner.common.errors import HybridError

if TYPE_CHECKING:  # huggingface_hub is slow to import
    from hybrid.models.offers import Pick
    from hybrid.models.transfer import Watch

WITH_QUANT = re.compile(r"(?P<name>.+):(?P<quant>[\w.-]+)")


def resolve(typed: str, projector: bool = False) -> Path:
    return find(typed, projector).file


def find(typed: str, projector: bool = False, pick: "Pick | None" = None) -> Found:
    """A file, a folder, or a name from Hugging Face or Ollama. Folders and names take a `:QUANT`."""
    here = find_here(typed, projector)
    return here if isinstance(here, Found) else pull(here, projector, pick=pick)


def find_here(typed: str, projector: bool = False) -> Found | Address:
    """Gives the address of one that has to be downloaded."""
    name, quant = typed.strip(), None
    if not _exists(name) and (parts := WITH_QUANT.fullmatch(name)):
        name, quant = parts["name"], parts["quant"].upper()
    if _exists(name):
        path = Path(name).expanduser().absolute()  # not resolved: shards are found by a link's own name
        if path.is_dir():
            return _from_folder(path, quant, projector)
        if quant:
            raise HybridError(f"{path} is a file, so it takes no :{quant}.")
        return Found(path)
    address = parse_address(typed.strip())
    if found := (address and downloaded(address, projector)) or borrowed(typed.strip(), projector):
        return found
    if address:
        return address
    raise HybridError(
        f"{name or 'A model with no name'} does not exist.",
        "MODEL is a GGUF file, a folder, or a Hugging Face OWNER/NAME[:QUANT].",
    )


def drafter(typed: str, found: Found, kind: str) -> Path | None:
    """The one of that kind beside the model. If we have downloaded that, it may be still on the hub."""
    file, address = found.drafter(kind), parse_address(typed.strip())
    if file or not address or not found.file.is_relative_to(downloads.home_of(address.repository)):
        return file
    from hybrid.models import hub

    return hub.fetch_drafter(address, found.file, kind)


def _exists(name: str) -> bool:
    return bool(name) and os.path.lexists(Path(name).expanduser())


def _from_folder(folder: Path, quant: str | None, projector: bool) -> Found:
    names = files.names_in(folder)
    if chosen := files.choose(str(folder), names, quant, projector):
        return Found.among(folder, names, chosen)
    sources = [(folder / name) for name in files.convertible(str(folder), names)]
    state = repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources])
    target = cache_dir() / "models/converted" / hashlib.sha256(state.encode()).hexdigest()[:16]
    name, quant = files.converted_name(folder.resolve().name, quant, projector)
    return Found(convert.convert(folder, target / name, quant, projector), source=folder)


def downloaded(address: Address, projector: bool = False) -> Found | None:
    file = downloads.target_of(downloads.link_of(address, projector))
    if not file or not downloads.is_whole(file):
        return None
    folder = downloads.snapshot(address.repository, downloads.commit_of(address.repository, file))
    if file.parent == folder / downloads.CONVERTED and (folder / "config.json").exists():
        return Found(file, source=folder)
    return Found.among(folder, files.names_in(folder), file.relative_to(folder).as_posix())


def pull(
    address: Address,
    projector: bool = False,
    newest: bool = False,
    pick: "Pick | None" = None,
    watch: "Watch | None" = None,
) -> Found:
    from hybrid.models import hub

    file = hub.fetch(address, projector, newest, pick, watch)
    return downloaded(address, projector) or Found(file)


def all_downloaded() -> dict[Address, Found]:
    """The whole models in hybrid's cache, each by one of its names."""
    addresses = (downloads.address_of(link) for link in downloads.links() if link.name.startswith("model-"))
    by_file = {found.file: (address, found) for address in addresses if (found := downloaded(address))}
    return dict(by_file.values())


def borrowed(typed: str, projector: bool = False) -> Found | None:
    """From another program's cache."""
    address = parse_address(typed)
    for each in elsewhere.repositories() if address else ():
        if address and (found := _in_repository(each, address, projector)):
            say(f"Using {found.file}, which {each.program} has downloaded.")
            return found
    spellings = {typed, f"hf.co/{address}"} if address else {typed}
    wanted = {f"{each}{tag}".lower() for each in spellings for tag in ("", ":latest")}
    for model in elsewhere.ollama_models():
        if model.name.lower() in wanted and (file := model.projector if projector else model.file):
            say(f"Using {file}, which Ollama has downloaded.")
            return Found(file if projector else _named(file, model.name), model.projector, model.parameters)
    return None


def _in_repository(repository: elsewhere.Repository, address: Address, projector: bool) -> Found | None:
    if repository.name.lower() != address.repository.lower() or address.revision not in repository.revisions:
        return None
    names = repository.names()
    whole = [name for name in address.within(names) if downloads.is_whole(repository.folder / name)]
    with suppress(HybridError):  # the hub has more to choose from
        if chosen := files.choose("", whole, address.quant, projector, files.PREFERRED_QUANTS):
            return Found.among(repository.folder, names, chosen)
    return None


def _named(blob: Path, name: str) -> Path:
    """A model is called after its file, and Ollama calls a file after its digest."""
    stem = name.rpartition("/")[2].removesuffix(":latest")
    link = cache_dir() / "models/linked" / hashlib.sha256(bytes(blob)).hexdigest()[:16] / f"{stem}.gguf"
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(blob)
    return link


def in_folder(folder: Path) -> list[Found]:
    """Every GGUF model in it, and two levels down, as LM Studio lays them out."""
    if not folder.is_dir():
        raise HybridError(f"{folder} is not a folder.")
    folder = folder.absolute()
    models = [folder / name for name in files.models_among(files.names_in(folder, ("*", "*/*", "*/*/*")))]
    # What lies among several models at the top is nobody's in particular.
    return [
        Found(file)
        if file.parent == folder and sum(other.parent == folder for other in models) > 1
        else Found.among(file.parent, files.names_in(file.parent, ("*",)), file.name)
        for file in models
    ]
