"""A long prompt beside other users."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from hybrid.evaluate.client import Client, lines
from hybrid.evaluate.prompts import passage
from tests.support.serving import ENDLESS, eventually, serve

BATCH = 2048


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, "--ctx", 8192, "--parallel", 2, "--batch", BATCH) as running:
        yield running


def batches(server, seed):
    """The size of each that a prompt of about 1,500 tokens was read in."""
    body = {"prompt": passage(6500, seed), "max_tokens": 1, "stream": True, "return_progress": True}
    events = Client(server.url).call("/v1/completions", body).events
    counts = [each["prompt_progress"] for each in events if "prompt_progress" in each]
    reached = sorted({counts[0]["cache"], *(each["processed"] for each in counts)})
    return [later - earlier for earlier, later in pairwise(reached)]


def test_a_prompt_is_read_in_small_batches_only_while_another_is_answered(server):
    stream = Client(server.url).open("/v1/completions", ENDLESS | {"stream": True})
    next(lines(stream))
    first, *others = batches(server, "beside")
    stream.close()
    assert first <= 64 and others
    eventually(lambda: not server.call("/status")[1]["running"])
    assert len(batches(server, "alone")) == 1


def test_status_shows_how_far_a_prompt_has_been_read(server):
    def progress():
        return [each for each in server.call("/status")[1]["prefills"] if all(each.values())]

    prompt = passage(33_000, "status")
    length = len(server.call("/tokenize", {"content": prompt, "add_special": True})[1]["tokens"])
    other = Client(server.url).open("/v1/completions", ENDLESS | {"stream": True})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(Client(server.url).open, "/v1/completions", {"prompt": prompt, "stream": True})
        (seen,) = eventually(progress)
        job.result().close()
    other.close()
    assert seen["read_tokens"] < seen["prompt_tokens"] == length
    eventually(lambda: not server.call("/status")[1]["prefills"])
