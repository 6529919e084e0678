import pytest

from hybrid.cert.server import serving
from hybrid.evaluate.e2e.check import Failed
from tests.support.placing import plan_for
from tests.support.serving import eventually


@pytest.mark.parametrize(("strategy", "domains"), [("single", 1), ("pp", 2)])
def test_loading_is_not_taken_for_work(runtime, smollm, tmp_path, strategy, domains):
    with serving(plan_for(runtime, smollm, strategy=strategy, cpu_domains=domains), tmp_path) as server:
        loaded = server.plan()
        assert all(device.busy_s for device in loaded.devices)
        with pytest.raises(Failed, match="cpu:0 has computed nothing"):
            server.devices_did_work(loaded)
        server.client.call("/v1/completions", {"prompt": "1, 2,", "max_tokens": 100, "ignore_eos": True})
        assert server.devices_did_work(loaded).count("cpu:") == domains


def test_a_worker_that_was_replaced_is_noticed(runtime, smollm, tmp_path):
    with serving(plan_for(runtime, smollm), tmp_path) as server:
        server.never_restarted()
        server.tree[1].kill()
        eventually(lambda: server.client.call("/status").json["restarts"])
        with pytest.raises(Failed, match="SIGKILL"):
            server.never_restarted()
