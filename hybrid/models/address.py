"""A model on Hugging Face, as people type it or copy it from a browser."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

SITE = re.compile(r"hf://(models/)?|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
REVISION = r"refs/(?:pr|convert)/[\w.-]+|\w[\w.%-]*"
PARTS = re.compile(
    rf"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<at>{REVISION}))?"
    rf"(?:/(?:tree|blob|resolve|raw)/(?P<page>{REVISION}))?(?:/(?P<path>[^:]*))?"
    rf"(?::(?P<quant>[\w.-]+)(?:@(?P<last>{REVISION}))?)?"
)
MAX_LENGTH = 2048


@dataclass(frozen=True)
class Address:
    repository: str
    quant: str | None = None
    revision: str | None = None
    """A branch, a tag or a commit. None is the main branch."""
    path: str = ""
    """A GGUF file or a folder in the repository."""

    def __str__(self) -> str:
        within = f"{self.repository}{f'@{self.revision}' if self.revision else ''}"
        name = f"hf://{within}/{self.path}" if self.path else within
        return f"{name}:{self.quant}" if self.quant else name

    def within(self, names: list[str]) -> list[str]:
        """Those of a repository's files that it can mean."""
        return [name for name in names if not self.path or f"{name}/".startswith(f"{self.path}/")]


def parse_address(typed: str) -> Address | None:
    site = SITE.match(typed)
    rest, _, query = typed[site.end() :].partition("#")[0].partition("?") if site else (typed, "", "")
    if len(rest) > MAX_LENGTH or not (parts := PARTS.fullmatch(rest)):
        return None
    path = unquote(parts["path"] or "").strip("/") or parse_qs(query).get("show_file_info", [""])[0]
    # Without the site's name, these are a mistyped path on this machine.
    if not site and (path or parts["page"] or rest.lower().endswith(".gguf")):
        return None
    revision = unquote(parts["page"] or parts["at"] or parts["last"] or "main")
    quant = (parts["quant"] or "LATEST").upper()  # that is the tag which Ollama's clients add
    return Address(
        parts["repository"],
        None if quant == "LATEST" else quant,
        None if revision == "main" else revision,
        path,
    )
