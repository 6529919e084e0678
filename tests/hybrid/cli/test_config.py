"""hybrid.toml, and how it combines with the command line."""

from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from hybrid.cli import config, serve
from hybrid.cli.main import app
from hybrid.front.conversation.defaults import Defaults
from planner.common.errors import HybridError
from planner.common.units import GIB, parse_duration

STORED = (Path(__file__).parents[2] / "stored/config-1.toml").read_text()
COMMAND = typer.main.get_command(app)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """What `hybrid serve` makes of a file and its arguments, up to where it would listen."""
    file = tmp_path_factory.mktemp("config") / "hybrid.toml"

    class Reached(Exception):
        pass

    def read(text, *arguments):
        def stop(*given, **named):
            raise Reached(model_list_of(*given, **named))

        file.write_bytes(text.encode())
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Reached) as reached:
            model_list_of = serve.model_list_of
            patch.setattr(serve, "model_list_of", stop)
            COMMAND.main(["serve", "--config", str(file), *arguments], standalone_mode=False)
        return reached.value.args[0]

    read.folder = file.parent
    return read


def test_the_stored_file(listed):
    found = listed(STORED)
    chat, embed = found.entries
    assert (found.server.port, found.server.default_model, found.caps) == (8081, "chat", {"cpu:0": 20 * GIB})
    assert (chat.placement.ctx, chat.serving.keep_loaded, embed.placement.ctx) == (4096, True, 256)
    assert chat.defaults == Defaults({"temperature": 0.7}, {"preserve_thinking": True})
    assert chat.aliases == {"quick": Defaults(thinking=False)}
    assert (embed.serving.idle_s(), list(embed.aliases)) == (1800, ["text-embedding-3-small"])


def test_a_file_as_people_save_it(listed):
    untidy = STORED.replace("idle-unload", "  Idle_Unload").replace("30m", " 30M ").replace("\n", "\r\n\r\n")
    found, clean = listed(f"\ufeff{untidy}"), listed(STORED)
    assert found.server == clean.server and found.entries[1].serving.idle_s() == 1800


def test_a_model_outranks_the_command_line_which_outranks_the_top(listed):
    found = listed(STORED, "--port", "8080", "--ctx", "512", "--temperature", "0", "other.gguf")
    assert found.server.port == 8080
    assert [(x.placement.ctx, x.defaults.sampling["temperature"]) for x in found.entries] == [
        (512, 0), (512, 0.7), (256, 0),
    ]  # fmt: skip


def test_it_takes_every_option():
    options = COMMAND.commands["serve"].params[1:]
    assert {*config.NAMES} == {each.opts[0][2:] for each in options if not each.hidden} - {"config", "alias"}


def test_paths_start_from_the_file(listed):
    (listed.folder / "a.gguf").touch()
    (entry,) = listed('[models.a]\nmodel = "a.gguf"\nlora = "x.gguf"\ndevices = ["cuda:0", "cpu:0"]').entries
    assert (entry.placement.model, entry.placement.lora) == (
        f"{listed.folder}/a.gguf",
        [f"{listed.folder}/x.gguf"],
    )
    assert entry.placement.devices == "cuda:0,cpu:0"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("temperature", "temprature", "line 11: there is no option 'temprature'. The nearest is temperature"),
        ("[models.embed]", "[model.embed]", "line 17: there is no option 'model'. The nearest is models"),
        ("ctx = 256", "ctx = 2", "line 20: ctx: .*64"),
        ("ctx = 256", "ctx = 256.5", "line 20: ctx: "),
        ("ctx = 256", "ctx = [\n1,\n2,\n]", "line 20: ctx takes one"),
        ("ctx = 256", "port = 1", "line 20: port belongs at the top"),
        ("ctx = 256", "ctx = 256\nCTX = 128", "line 21: ctx is given twice"),
        ("thinking = false", "ctx = 512", "line 15: ctx belongs in a model's table"),
        ("thinking = false", "no-thinking = true", "line 15: write thinking = false"),
        ("thinking = false", 'effort = "huge"', "line 15: effort: .*xhigh"),
        ('"30m"', "30", "line 3: idle-unload: '30' is not a duration"),
        ('"20GiB"', '"20"', "line 6: memory: '20' is not a size"),
        ("schema = 1", "schema = 2", "line 1: this release reads schema 1"),
        ('model = "sentence', '# "', "line 17: embed has no model"),
        ("port = 8081", "port = ", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_has_its_line(listed, right, wrong, message):
    with pytest.raises(HybridError, match=message):
        listed(STORED.replace(right, wrong))


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), (" 15 Min", 900), ("1h30m", 5400), ("0", 0)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


VALUES = st.recursive(
    st.sampled_from(
        ["1", "-1", "nan", "true", '""', '"~nobody/x"', '"a:b"', '"\\u0000"', "2026-01-01", "9" * 30]
    ),
    lambda inner: inner.map("[{}]".format) | inner.map("{{ a = {} }}".format),
    max_leaves=3,
)
KEYS = [
    "schema",
    "models",
    "model",
    "aliases",
    *(x.opts[0][2:] for x in COMMAND.commands["serve"].params[1:]),
]


@pytest.mark.fuzz
@given(st.integers(0, STORED.count("\n")), st.sampled_from(KEYS), VALUES)
def test_any_line_gives_a_lineup_or_a_message(listed, at, key, value):
    lines = STORED.split("\n")
    lines[at] = f"{key} = {value}"
    try:
        assert len(listed("\n".join(lines)).entries) <= 3
    except HybridError as error:
        assert error.cause
