"""Keeps a model's files open, so that every engine process of a server loads the same ones.

A file that is deleted, or that another is moved over, lives on while it is open, and the engine reaches it
through a link to the descriptor. Nothing can keep a file from being written to, so that is noticed instead.
"""

import fcntl
import hashlib
import os
import resource
import stat
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from planner.common.errors import HybridError
from planner.model.facts import Model, shards
from planner.plan.record import Plan
from planner.plan.request import Request

SAMPLES, SAMPLE_BYTES = 64, 4096
QUIET_S, QUIET_LIMIT_S = 1, 10


class FilesChanged(HybridError):
    """What was read of the model no longer describes its files."""


def fingerprint(descriptor: int) -> str:
    """Reading all of it would take minutes. The time shows an edit, and the samples another fine-tune."""
    status = os.fstat(descriptor)
    digest = hashlib.sha256(repr((status.st_size, status.st_mtime_ns)).encode())
    for number in range(SAMPLES):
        digest.update(os.pread(descriptor, SAMPLE_BYTES, status.st_size * number // SAMPLES))
    return digest.hexdigest()


def _times(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Held:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._seen = descriptor, _times(os.fstat(descriptor))
        self._fingerprint = fingerprint(descriptor)

    def is_as_it_was(self) -> bool:
        """The kernel sets the times before it writes. A new name or mode changes only the last of them."""
        with suppress(OSError):  # a network file system may have lost it
            now = _times(os.fstat(self.descriptor))
            if now[:2] == self._seen[:2] and (
                now == self._seen or fingerprint(self.descriptor) == self._fingerprint
            ):
                self._seen = now
                return True
        return False

    def is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.descriptor), path.stat())
        return False


class HeldFiles:
    """Hold each file before it is read, and seal them once the plan is made. Any thread may then ask."""

    def __init__(self) -> None:
        self._held: dict[Path, _Held] = {}
        self._links: dict[Path, Path] = {}
        self._change: str | None = None
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    def hold(self, path: Path) -> Path:
        """With its other shards. Whoever reads it says what is wrong with one that cannot be opened."""
        for file in shards(path):
            with suppress(OSError):
                if file not in self._held and stat.S_ISREG(file.stat().st_mode):
                    self._held[file] = _Held(self._open(file))
        return path

    def _open(self, path: Path) -> int:
        """The server's connections keep as many descriptors as they had."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 1, hard), hard))
        descriptor = os.open(path, os.O_RDONLY)
        self._stack.callback(os.close, descriptor)
        return descriptor

    def seal(self) -> None:
        """Makes the links. Until now the files were read by their names, which must not have moved on."""
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hybrid-")))
        fcntl.flock(self._open(folder), fcntl.LOCK_SH)  # or systemd-tmpfiles would delete it as it ages
        parents = list(dict.fromkeys(path.parent for path in self._held))
        for path, held in self._held.items():
            # The engine finds shards by their names.
            link = self._links[path] = folder / str(parents.index(path.parent)) / path.name
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(Path("/proc/self").resolve() / "fd" / str(held.descriptor))
            if not held.is_at(path):
                self._change = f"{path} was replaced while it was being read"

    def close(self) -> None:
        """The disk space of a deleted file is freed now."""
        self._held = {}
        self._stack.close()

    def change(self) -> str | None:
        """Why they can no longer be used, as a clause. It costs a system call for each file."""
        for path, held in self._held.items():
            if not self._change and not held.is_as_it_was():
                self._change = f"{path} has been written to"
        return self._change

    def require_unchanged(self) -> None:
        if change := self.change():
            raise FilesChanged(f"The model has to be read again, since {change}.")

    def wait_until_quiet(self) -> None:
        """For whatever is at their paths now. A copy that is under way may have its full length already."""

        def look() -> list[object]:
            return [path.exists() and _times(path.stat()) for path in self._held]

        for _ in range(QUIET_LIMIT_S // QUIET_S):
            before = look()
            time.sleep(QUIET_S)
            if look() == before:
                return
        raise HybridError("Its files are still being written.")

    def _link(self, path: Path) -> Path:
        return self._links.get(path, path)

    def linked_model(self, model: Model) -> Model:
        return replace(model, files=tuple(map(self._link, model.files)))

    def linked_request(self, request: Request) -> Request:
        return replace(
            request,
            draft=request.draft and self.linked_model(request.draft),
            projector=request.projector and self._link(request.projector),
            adapters=tuple(replace(each, file=self._link(each.file)) for each in request.adapters),
        )

    def linked_plan(self, plan: Plan) -> Plan:
        return _with_paths(plan, self._link)

    def named_plan(self, plan: Plan) -> Plan:
        """With the paths that the user knows."""
        names = {link: path for path, link in self._links.items()}
        return _with_paths(plan, lambda path: names.get(path, path))


def _with_paths(plan: Plan, changed: Callable[[Path], Path]) -> Plan:
    own = plan.model
    model = own.but(
        files=tuple(map(changed, own.files)),
        projector=own.projector and changed(own.projector),
        draft=own.draft and changed(own.draft),
        adapters=tuple(map(changed, own.adapters)),
    )
    return plan.but(model=model, replicas=tuple(_with_paths(copy, changed) for copy in plan.replicas))
