"""Picks a model among the file names of a folder or a repository."""

import re
from collections.abc import Sequence
from pathlib import Path

from backends.engine.convert import DEFAULT_QUANT
from planner.common.errors import HybridError
from planner.model.drafter import DRAFTER_KINDS
from planner.model.facts import name_of, shards

CONVERTER_READS = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")
PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_XL", "Q8_0", "F16")
PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")
DRAFTER_QUANTS = ("Q8_0", "Q4_K_M", "F16", "BF16")
QUANT_SUFFIX = re.compile(r"[-.](UD-)?([IT]?Q\d\w*|B?F\d\d|\w\wFP4\w*)$", re.IGNORECASE)
GENERATION_CONFIG = "generation_config.json"
COMPANION = re.compile(rf"^(mtp-|imatrix|({'|'.join(DRAFTER_KINDS)})-)|[._-]imatrix\.gguf$", re.IGNORECASE)


def choose(
    where: str, names: Sequence[str], quant: str | None, projector: bool, preferred: Sequence[str] = ()
) -> str | None:
    """The first shard of the one GGUF that is meant, or None if the model has to be converted."""
    models = models_among(names, projector)
    matching = of_quant(models, quant) if quant else models
    if not quant:
        matching = next(filter(None, (of_quant(models, default) for default in preferred)), models)
    if len(matching) == 1:
        return matching[0]
    if not models or (not matching and any(name.endswith(".safetensors") for name in names)):
        return None
    state = "several GGUF models" if matching else f"no {quant} GGUF"
    listing = ", ".join(Path(name).name for name in (matching or models)[:40])
    raise HybridError(f"{where} has {state}.", f"Name one as {where}:QUANT. It has {listing}.")


def names_in(folder: Path, depths: Sequence[str] = ("*", "*/*")) -> list[str]:
    names = (file.relative_to(folder).as_posix() for depth in depths for file in folder.glob(depth))
    return sorted(name for name in names if not is_hidden(name))


def is_hidden(name: str) -> bool:
    """As macOS's `._NAME.gguf` is, at any depth."""
    return "/." in f"/{name}"


def without_quant(name: str) -> str:
    return QUANT_SUFFIX.sub("", name_of(Path(name))).lower()


def models_among(names: Sequence[str], projector: bool = False) -> list[str]:
    """Each by its first shard."""
    ggufs = {Path(name) for name in names if name.lower().endswith(".gguf") and not is_hidden(name)}
    ggufs = {
        file
        for file in ggufs
        if ("mmproj" in file.name.lower()) == projector and not COMPANION.search(file.name)
    }
    return sorted({str(next(shard for shard in shards(file) if shard in ggufs)) for file in ggufs})


def projector_among(names: Sequence[str], model: str) -> str | None:
    """The one beside that model, or else the one at the top. Of several, only by their quantisation."""
    for folder in (Path(model).parent, Path()):
        found = [name for name in models_among(names, projector=True) if Path(name).parent == folder]
        found = next(filter(None, (of_quant(found, quant) for quant in PROJECTOR_QUANTS)), found)
        if found:
            return found[0] if len(found) == 1 else None
    return None


def drafter_among(names: Sequence[str], model: str, kind: str) -> str | None:
    """One beside that model or at the top, whose name without its quantisation is within the model's."""

    def is_for_model(file: Path) -> bool:
        about = QUANT_SUFFIX.sub("", file.stem[len(kind) :]).strip("-.").lower()
        return file.parent in (Path(model).parent, Path()) and about in model.lower()

    files = [Path(name) for name in names if name.lower().endswith(".gguf")]
    found = [str(x) for x in files if x.name.lower().startswith(f"{kind}-") and is_for_model(x)]
    found = next(filter(None, (of_quant(found, quant) for quant in DRAFTER_QUANTS)), found)
    return found[0] if found else None


def of_quant(models: Sequence[str], quant: str) -> list[str]:
    """Q4_K is not Q4_K_M, and IQ3_S is UD-IQ3_S only if there is no plain one."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
    found = [name for name in models if word.search(Path(name).name)]
    return [name for name in found if f"ud-{quant}".lower() not in name.lower()] or found


def convertible(where: str, names: Sequence[str]) -> list[str]:
    """The files that the converter reads."""
    names = [name for name in names if not is_hidden(name)]
    if not any(name.endswith(".safetensors") and "/" not in name for name in names):
        raise HybridError(f"{where} has no GGUF model and no safetensors.")
    if "config.json" not in names:
        raise HybridError(f"{where} has safetensors but no config.json.", "Download the whole repository.")
    # Sentence encoders keep their pooling in numbered folders.
    return [
        name for name in names if name.endswith(CONVERTER_READS) and re.fullmatch(r"(\d+_\w+/)?[^/]+", name)
    ]


def conversion_quant(quant: str | None, projector: bool) -> str:
    return quant or ("F16" if projector else DEFAULT_QUANT)


def converted_name(model: str, quant: str | None, projector: bool) -> tuple[str, str]:
    quant = conversion_quant(quant, projector)
    return f"{'mmproj-' if projector else ''}{model}-{quant}.gguf", quant
