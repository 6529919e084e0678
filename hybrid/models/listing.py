"""The files of one revision of a repository on Hugging Face."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from hybrid.models import downloads, transfer
from hybrid.models.address import Address
from planner.common.console import say
from planner.common.errors import HybridError


@dataclass(frozen=True)
class Listing:
    repository: str
    commit: str
    names: list[str]

    @property
    def folder(self) -> Path:
        return downloads.snapshot(self.repository, self.commit)

    def url(self, name: str) -> str:
        return hf.hf_hub_url(self.repository, name, revision=self.commit)

    def source(self, name: str) -> transfer.Source:
        ask = partial(hf.get_hf_file_metadata, self.url(name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        remote = transfer.patiently(ask)
        digest = re.sub(r"\W", "", remote.etag or "")
        return transfer.Source(self.url(name), name, remote.size or 0, digest, remote.xet_file_data)


def listing_of(address: Address, begun: str | None = None) -> Listing:
    """`begun` is the commit of a download that is to be finished."""
    ask = partial(hf.HfApi().model_info, address.repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    try:
        info = transfer.patiently(partial(ask, revision=begun or address.revision), connected=False)
    except errors.RevisionNotFoundError:
        if not begun:
            raise
        say(
            f"{address.repository} no longer has the revision that was being downloaded, so it starts afresh."
        )
        return listing_of(address)
    if not re.fullmatch(r"[0-9a-f]{7,64}", info.sha or ""):
        raise HybridError(f"The hub names no commit for {address.repository}.")
    names = [file.rfilename for file in info.siblings or () if _stays_inside(file.rfilename)]
    return Listing(address.repository, str(info.sha), names)


def _stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


@contextmanager
def explaining(address: Address) -> Iterator[None]:
    repository = address.repository
    try:
        yield
    except HybridError:
        raise
    except errors.GatedRepoError as error:
        remedy = "Accept its terms on huggingface.co, and set HF_TOKEN."
        raise HybridError(f"{repository} is gated.", remedy) from error
    except errors.RevisionNotFoundError as error:
        raise HybridError(f"{repository} has no branch, tag or commit {address.revision}.") from error
    except errors.RepositoryNotFoundError as error:
        raise HybridError(
            f"{repository} is neither a path here nor a model on Hugging Face.",
            "Check the name. For a private repository, set HF_TOKEN.",
        ) from error
    except Exception as error:  # the library lets its HTTP client's own errors through
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise HybridError(f"Cannot download {repository}: {reason}", "Run again to resume.") from error
