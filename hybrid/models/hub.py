"""Downloads a model from Hugging Face into the cache."""

import hashlib
import os
from pathlib import Path

from backends.engine import convert
from hybrid.models import downloads, elsewhere, files, transfer
from hybrid.models.address import Address
from hybrid.models.listing import Listing, explaining, listing_of
from hybrid.models.offers import Offers, Pick
from hybrid.models.transfer import Watch
from planner.common.cache import exclusive
from planner.common.errors import HybridError
from planner.model.facts import shards

SHA256_LENGTH = 64


def fetch(
    address: Address,
    projector: bool,
    newest: bool = False,
    pick: Pick | None = None,
    watch: Watch | None = None,
) -> Path:
    """Finishes the revision that was begun, unless the `newest` is wanted."""
    repository, link = address.repository, downloads.link_of(address, projector)
    before = downloads.target_of(link)
    with explaining(address):
        begun = downloads.commit_of(repository, before) if before and not newest else None
        listing = listing_of(address, begun)
        offers = Offers(address, listing)
        chosen = offers.meant(projector=True) if projector else _model_among(offers, before, pick)
        file, sources = _files_of(address, listing, chosen, projector)
        keeps_old = bool(before and downloads.is_whole(before))  # until the new one is whole
        if not keeps_old:
            downloads.remember(link, file)
        for name in (*(() if projector else _companions(listing, sources[0])), *sources):
            _download(listing, name, watch)
    if not chosen:
        convert.convert(listing.folder, file, files.conversion_quant(address.quant, projector), projector)
    downloads.remember(link, file)
    if before and before != file:
        downloads.discard(repository, before)
    return file


def fetch_drafter(address: Address, model: Path, kind: str) -> Path | None:
    """From the revision that the model is of."""
    with explaining(address):
        listing = listing_of(address, downloads.commit_of(address.repository, model))
        if not (
            name := files.drafter_among(listing.names, model.relative_to(listing.folder).as_posix(), kind)
        ):
            return None
        _download(listing, name, None)
    return listing.folder / name


def _companions(listing: Listing, model: str) -> list[str]:
    """They come before the model, since a model that is whole is taken to need no network."""
    names = (files.GENERATION_CONFIG, files.projector_among(listing.names, model))
    return [name for name in names if name and name in listing.names]


def _model_among(offers: Offers, before: Path | None, pick: Pick | None) -> str | None:
    """A name keeps the quantisation that it has stood for."""
    if kept := [name for name in offers.names if before and before.name == Path(name).name]:
        return kept[0]
    return pick(offers) if pick and len(offers.names) > 1 else offers.meant()


def _files_of(
    address: Address, listing: Listing, chosen: str | None, projector: bool
) -> tuple[Path, list[str]]:
    """The model's file, and the repository's files that it takes."""
    repository = address.repository
    if chosen:
        parts = [shard.as_posix() for shard in shards(Path(chosen))]
        return listing.folder / parts[0], parts
    sources = files.convertible(repository, listing.names)
    name, quant = files.converted_name(Path(repository).name, address.quant, projector)
    convert.require_convertible(repository, quant)
    return listing.folder / downloads.CONVERTED / name, sources


def _download(listing: Listing, name: str, watch: Watch | None) -> None:
    target = listing.folder / name
    with exclusive(target, f"downloading {name}"):
        if target.exists():
            return
        target.unlink(missing_ok=True)  # a link to what another program has deleted
        source = listing.source(name)
        size, digest = source.size_bytes, source.digest
        if _adopt(listing.repository, name, target, size, digest):
            return
        partial = target.with_name(f"{target.name}.{digest[:16]}.part")
        for folder in _own_folders(listing.repository):
            if not partial.exists() and (earlier := (folder / name).with_name(partial.name)).exists():
                earlier.rename(partial)
        transfer.complete(source, partial, watch)
        if not _is_intact(partial, size, digest):
            partial.unlink()
            raise HybridError(
                f"{name} arrived damaged: its size or SHA-256 is wrong.", "Run again to download it anew."
            )
        partial.rename(target)


def _own_folders(repository: str) -> list[Path]:
    home = downloads.home_of(repository)
    return [home, *home.glob("@*")]


def _adopt(repository: str, name: str, target: Path, size: int, digest: str) -> bool:
    """Takes the same file from another revision, or from another program's cache."""
    own = _own_folders(repository)
    others = [each.folder for each in elsewhere.repositories() if each.name.lower() == repository.lower()]
    for folder in (*own, *others) if len(digest) == SHA256_LENGTH else ():
        if (file := folder / name).is_file() and _is_intact(file, size, digest):
            if folder in own:
                os.link(file, target, follow_symlinks=False)
            else:
                target.symlink_to(file)
            return True
    return False


def _is_intact(path: Path, size: int, digest: str) -> bool:
    """A large file's ETag is its SHA-256."""
    if size not in (0, path.stat().st_size):
        return False
    with path.open("rb") as file:
        return len(digest) != SHA256_LENGTH or hashlib.file_digest(file, "sha256").hexdigest() == digest
