"""Downloads from a hub on loopback."""

import hashlib
import json
import random
import shutil
import socket
import subprocess

import hf_xet
import pytest
from huggingface_hub import constants

from hybrid.models import find, lookup, resolve, stored, transfer
from hybrid.models.address import Address
from planner.common.errors import HybridError
from planner.common.units import MIB
from tests.support.conversations import QWEN
from tests.support.hub import NEW, OLD, hub_with
from tests.support.serving import HYBRID, cache_without_models, eventually, hybrid, serve

FIRST, SECOND = (f"big-F16-0000{n}-of-00002.gguf" for n in (1, 2))


def use_hub(monkeypatch, port):
    monkeypatch.setenv("HF_ENDPOINT", url := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


@pytest.fixture
def hub(runtime, tmp_path, monkeypatch):
    with hub_with({FIRST: b"old 1", SECOND: b"old 2"}) as server:
        monkeypatch.setenv("HYBRID_CACHE", cache_without_models(tmp_path))
        use_hub(monkeypatch, server.server_port)
        yield server


def contents(typed="acme/tiny"):
    return [resolve(typed).with_name(name).read_bytes() for name in (FIRST, SECOND)]


def test_a_killed_download_resumes_and_the_commands_manage_it(hub, shaped, tmp_path):
    content = shaped("tiny", "F16").read_bytes()
    hub.commits, hub.stall_at = {OLD: {"tiny-F16.gguf": content}}, 15 * MIB
    with subprocess.Popen([*HYBRID, "models", "pull", "acme/tiny"], stderr=subprocess.DEVNULL) as first:
        eventually(lambda: any(part.stat().st_size > MIB for part in (tmp_path / "models").rglob("*.part")))
        first.kill()
    hub.stall_at = None
    assert "acme/tiny (in part)" in hybrid("models", "list")
    assert "tiny-F16" in hybrid("models", "pull", "acme/tiny")
    assert len(hub.fetched) == 2 and hub.fetched[1][1] > MIB and resolve("acme/tiny").read_bytes() == content
    assert "tiny-F16" in hybrid("plan", "https://huggingface.co/acme/tiny", env={"HF_HUB_OFFLINE": "1"})
    assert json.loads(hybrid("models", "list", "--json"))["models"][0]["size_bytes"] == len(content)
    assert f"frees {len(content) / MIB:.0f} MiB" in hybrid("models", "rm", "acme/tiny:f16")
    assert "no model acme/tiny" in hybrid("models", "rm", "acme/tiny", ok=False)


@pytest.mark.parametrize("history_is_kept", [True, False])
def test_a_model_is_never_made_of_two_revisions(hub, history_is_kept):
    hub.refused = SECOND
    with pytest.raises(HybridError, match="Run again to resume"):
        resolve("acme/tiny")
    hub.refused = None
    hub.commits = (hub.commits if history_is_kept else {}) | {NEW: {FIRST: b"new 1", SECOND: b"new 2"}}
    assert contents() == ([b"old 1", b"old 2"] if history_is_kept else [b"new 1", b"new 2"])
    assert stored.cache_bytes() == 10


def test_a_server_keeps_its_model_through_pull_and_rm(hub, tmp_path):
    def version(text):
        return {"m-F16.gguf": QWEN.write(tmp_path / "m.gguf", {"": text}).read_bytes()}

    hub.commits = {OLD: version("I am old.")}
    with serve("acme/tiny", "--ctx", 512) as server:
        hub.commits[NEW] = version("I am new.")
        for command in ("pull", "rm"):
            hybrid("models", command, "acme/tiny")
            server.children[0].kill()
            assert server.ask("Who?").choices[0].message.content == "I am old."


def test_a_deleted_shard_is_fetched_again(hub):
    resolve("acme/tiny").with_name(SECOND).unlink()
    assert contents() == [b"old 1", b"old 2"] and [name for name, _ in hub.fetched] == [FIRST, SECOND, SECOND]


def test_a_failed_head_does_not_end_a_download(hub, monkeypatch):
    monkeypatch.setattr(transfer, "FIRST_PAUSE_S", 0)
    hub.failing_heads = [503, 429]
    assert contents() == [b"old 1", b"old 2"] and not hub.failing_heads


@pytest.mark.parametrize("store_has_it", [True, False])
def test_xet_resumes_a_download_and_ranges_stand_in_for_it(hub, tmp_path, monkeypatch, store_has_it):
    """The store is the library's own, in a folder."""
    content, hub.xet_store = random.Random(0).randbytes(MIB), f"local://{tmp_path / 'store'}"
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_store) as commit:
        upload = commit.start_upload_bytes(content)
    hub.commits, hub.xet = (
        {OLD: {"m.gguf": content}},
        {"m.gguf": upload.result().xet_info.hash if store_has_it else "c" * 64},
    )
    (folder := tmp_path / f"models/hub/acme/tiny/@{OLD}").mkdir(parents=True)
    (folder / f"m.gguf.{hashlib.sha256(content).hexdigest()[:16]}.part").write_bytes(content[:1000])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    assert resolve("acme/tiny").read_bytes() == content
    assert hub.fetched == ([] if store_has_it else [("m.gguf", 1000)])


def test_hidden_files_are_no_models(hub, tmp_path):
    hub.commits = {OLD: {"Q4/m.gguf": b"real", "Q4/._m.gguf": b"finder", ".trash/m.gguf": b"old"}}
    file = resolve("acme/tiny")
    (file.parent / "._m.gguf").write_bytes(b"finder")
    assert file.read_bytes() == b"real" and [each.file for each in lookup.in_folder(file.parents[1])] == [
        file
    ]


def test_a_newer_revision_fetches_only_what_has_changed(hub):
    contents()
    hub.commits[NEW] = {FIRST: b"old 1", SECOND: b"new 2"}
    lookup.pull(Address("acme/tiny"), newest=True)
    assert contents() == [b"old 1", b"new 2"] and len(hub.fetched) == 3 and stored.cache_bytes() == 10
    assert contents(f"https://huggingface.co/acme/tiny/blob/{OLD}/{SECOND}") == [b"old 1", b"old 2"]
    assert stored.remove(f"hf://acme/tiny@{OLD}/{SECOND}") == 5 and contents() == [b"old 1", b"new 2"]


def test_the_first_releases_cache_is_used_and_mended(hub, tmp_path):
    home = tmp_path / "models/hub/acme/tiny"
    (home / ".chosen").mkdir(parents=True)
    (home / ".chosen/model-default").symlink_to(f"../{FIRST}")
    (home / FIRST).write_bytes(b"old 1")
    (home / SECOND).write_bytes(b"older")
    assert resolve("acme/tiny") == home / FIRST and not hub.fetched
    (home / SECOND).unlink()
    assert contents() == [b"old 1", b"old 2"] and hub.fetched == [(SECOND, 0)]


def test_a_projector_and_sampling_defaults_come_along(hub):
    extras = {"mmproj-F32.gguf": b"wide", "mmproj-F16.gguf": b"eyes", "generation_config.json": b"{}"}
    hub.commits[OLD] |= extras
    found = find("acme/tiny")
    assert (found.projector.read_bytes(), found.generation_config.read_bytes()) == (b"eyes", b"{}")
    shutil.rmtree(found.file.parent)
    assert find("acme/tiny") == found


def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.digest = "0" * 64
    with pytest.raises(HybridError, match=f"{FIRST} arrived damaged"):
        resolve("acme/tiny")
    assert not list((tmp_path / "models").rglob("*.part")) + list((tmp_path / "models").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("acme/typo", "neither a path here nor a model on Hugging Face"),
        ("acme/tiny@v9", "no branch, tag or commit v9"),
        ("hf://acme/tiny/typo.gguf", "has no typo.gguf"),
    ],
)
def test_an_unknown_name(hub, typed, cause):
    with pytest.raises(HybridError, match=cause):
        resolve(typed)


def test_a_hub_that_says_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub(monkeypatch, silent.getsockname()[1])
        assert "timed out" in hybrid("plan", "acme/tiny", env={"HF_HUB_ETAG_TIMEOUT": "1"}, ok=False)
