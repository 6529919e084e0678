"""The models that are on this machine: listing them, and deleting our own."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybrid.models import downloads, elsewhere, files
from hybrid.models.address import parse_address
from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from planner.common.records import Record
from planner.model.facts import name_of, shards
from planner.model.quantisation import quantisation_in

OURS = "hybrid"


class Stored(Record):
    name: str
    """As MODEL takes it."""
    program: str
    """That has downloaded it."""
    file: Path
    size_bytes: int
    whole: bool = True


def _size(paths: Iterable[Path]) -> int:
    """A file with two names counts once, and one that another program keeps not at all."""
    statuses = (path.lstat() for path in paths if path.is_file() and not path.is_symlink())
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def cache_bytes() -> int:
    return _size((cache_dir() / "models").rglob("*"))


def _quant(file: Path) -> str | None:
    return quantisation_in(name_of(file))


def _converted() -> list[Path]:
    return sorted((cache_dir() / "models/converted").glob("*/*.gguf"))


def listing() -> Iterator[Stored]:
    for link in downloads.links():
        if link.name.startswith("model-") and (file := downloads.target_of(link)):
            names = tuple(shard.name for shard in shards(file))
            size = _size(each for each in file.parent.glob("*") if each.name.startswith(names))
            name, whole = str(downloads.address_of(link)), downloads.is_whole(file)
            yield Stored(name=name, program=OURS, file=file, size_bytes=size, whole=whole)
    for file in _converted():
        yield Stored(name=str(file), program=OURS, file=file, size_bytes=_size([file]))
    for repository in elsewhere.repositories():
        for file in (repository.folder / name for name in files.models_among(repository.names())):
            quant = _quant(file) if None in repository.revisions else None
            yield _theirs(f"{repository.name}:{quant}" if quant else str(file), repository.program, file)
    yield from (_theirs(model.name, "Ollama", model.file) for model in elsewhere.ollama_models())


def _theirs(name: str, program: str, file: Path) -> Stored:
    size = sum(shard.stat().st_size for shard in shards(file) if shard.exists())
    return Stored(name=name, program=program, file=file, size_bytes=size, whole=downloads.is_whole(file))


def remove(typed: str) -> int:
    """Returns the bytes that it freed. A repository's bare name stands for all that is kept of it."""
    before, typed = cache_bytes(), typed.strip()
    if (file := Path(typed).expanduser().absolute()) in _converted():
        file.unlink()
    elif not _remove_download(typed):
        for each in listing():
            if each.program != OURS and typed.lower() in (each.name.lower(), each.name.lower().split(":")[0]):
                raise HybridError(f"{each.name} belongs to {each.program}.", f"Delete it there: {each.file}")
        raise HybridError(f"The cache has no model {typed}.", "`hybrid models list` shows what it has.")
    return before - cache_bytes()


def _remove_download(typed: str) -> bool:
    if not (address := parse_address(typed)):
        return False
    homes = (cache_dir() / "models/hub").glob("*/*")
    home = next((x for x in homes if "/".join(x.parts[-2:]).lower() == address.repository.lower()), None)
    if not home:
        return False
    repository = "/".join(home.parts[-2:])
    if not (address.quant or address.revision or address.path):
        shutil.rmtree(home)
        return True
    chosen = {link: file for link in downloads.links(repository) if (file := downloads.target_of(link))}
    by_quant = not (address.revision or address.path)
    doomed = {
        file
        for link, file in chosen.items()
        if link.name == downloads.link_of(address).name
        or (by_quant and link.name == "model-default" and _quant(file) == address.quant)
    }
    return all(map(remove_downloaded, doomed)) and bool(doomed)


def remove_downloaded(file: Path) -> bool:
    """With all its names. False for a file that hybrid has not downloaded, which is left as it is."""
    if not (links := [link for link in downloads.links() if downloads.target_of(link) == file]):
        return False
    repository = "/".join(links[0].parts[-4:-2])
    for link in links:
        link.unlink()
    downloads.discard(repository, file)
    if not any(downloads.links(repository)):
        shutil.rmtree(downloads.home_of(repository))
    return True
