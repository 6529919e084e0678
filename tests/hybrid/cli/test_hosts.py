"""Workers on other hosts: network namespaces of the tests' own, joined to this one by veth pairs."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import pytest

from planner.common.cache import cache_dir
from tests.support.serving import HYBRID, eventually, hybrid, serve
from tools.soak.machine import reserve_pair, started

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2"
)
CAPITAL = "What is the capital of France?"


def sh(command):
    subprocess.run(command.split(), check=True)


class Host:
    def __init__(self, number):
        self.name, self.subnet = f"hy{os.getpid() % 10**5}n{number}", f"198.18.{os.getpid() % 250}"
        self.near, self.ip = (f"{self.subnet}.{4 * number + end}" for end in (1, 2))
        self.address = f"{self.ip}:50052"
        self.device = f"cpu:0@{self.address}"

    def inside(self, command):
        sh(f"ip netns exec {self.name} {command}")

    def link(self, state):
        self.inside(f"ip link set eth0 {state}")


@contextmanager
def host(number, *options):
    made = Host(number)
    sh(f"ip netns add {made.name}")
    with ExitStack() as stack:
        stack.callback(sh, f"ip netns delete {made.name}")
        sh(f"ip link add {made.name} type veth peer name eth0 netns {made.name}")
        stack.callback(sh, f"ip link delete {made.name}")
        sh(f"ip address add {made.near}/30 dev {made.name}")
        sh(f"ip link set {made.name} up")
        made.inside(f"ip address add {made.ip}/30 dev eth0")
        made.inside("ip link set lo up")
        made.link("up")
        # One core each, since the hosts share this machine's.
        cpu = sorted(os.sched_getaffinity(0))[-1 - number % min(2, len(os.sched_getaffinity(0)))]
        command = [
            "ip",
            "netns",
            "exec",
            made.name,
            "taskset",
            "-c",
            str(cpu),
            *HYBRID,
            "worker",
            "--host",
            made.ip,
            "--trusted-network",
        ]
        process = stack.enter_context(
            subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.terminate)
        assert any(line.startswith("Offering") for line in process.stderr)
        yield made


def devices_of(server):
    return {device["id"] for device in server.call("/plan")[1]["devices"]}


@needs_root
@pytest.mark.slow
def test_three_hosts_serve_what_none_can_hold_and_two_carry_on(smollm):
    cap = ("--memory", "cpu:0=125MiB")
    options = (smollm, "--ctx", 256, "--parallel", 1, "--micro-batch", 32, "--no-from-disk", *cap)
    assert "short" in hybrid("plan", *options, ok=False)
    with host(0, *cap) as first, host(1, *cap) as second:
        workers = ("--workers", f"{first.address}, {second.address}")
        assert second.device in hybrid("devices", *workers)
        with serve(
            *options, *workers, "--strategy", "pp", "--devices", f"cpu:0,{first.device},{second.device}"
        ) as server:
            assert "Paris" in server.ask(CAPITAL).choices[0].message.content and len(devices_of(server)) == 3
            assert "lent to another server" in hybrid("plan", *options, *workers, ok=False)
            assert any(file.stat().st_size > 10e6 for file in (cache_dir() / "lent").rglob("*"))
            second.link("down")
            assert "Paris" in server.ask(CAPITAL).choices[0].message.content
            assert (
                devices_of(server) == {"cpu:0", first.device}
                and f"DEGRADED: {second.device} is lost" in server.log
            )
            first.link("down")
            status, refusal = server.call("/v1/completions", {"prompt": "a"})
            assert (status, server.call("/health")[0]) == (503, 503) and "is lost" in refusal["error"][
                "message"
            ]
            first.link("up")
            second.link("up")
            eventually(lambda: server.call("/health")[0] == 200, 120)
            assert "Paris" in server.ask(CAPITAL).choices[0].message.content


@needs_root
def test_every_split_works_across_hosts_and_a_slow_link_rules_out_tp(shaped, smollm):
    with host(0) as other:
        across = ("--workers", other.address, "--devices", f"cpu:0,{other.device}", "--ctx", 512)
        for strategy in ("tp", "overlay"):
            with serve(shaped("tiny-moe"), *across, "--strategy", strategy, "--split", "1,1") as server:
                assert server.ask("Hello", max_tokens=3).usage.completion_tokens == 3
                assert other.device in devices_of(server)

        def times_as_long():
            plan = json.loads(hybrid("plan", smollm, *across, "--workload", "chat", "--json"))
            seconds = {
                each["strategy"]: each["predicted"]["workload_s"]
                for each in plan["candidates"]
                if each["predicted"]
            }
            return plan["strategy"], seconds["tp"] / seconds["pp"]

        _, fast = times_as_long()
        sh(f"tc qdisc add dev {other.name} root tbf rate 30mbit burst 32kb latency 400ms")
        chosen, slow = times_as_long()
        assert chosen == "pp" and slow > 2 * fast


def test_a_worker_keeps_to_loopback_unless_told():
    assert "--trusted-network" in hybrid("worker", "--host", "0.0.0.0", ok=False)


def test_no_outgoing_connection_gets_a_workers_second_port():
    with ExitStack() as stack:
        port = reserve_pair(stack)
    with started(["worker", "--port", str(port)], "Offering"), socket.socket() as outgoing:  # noqa: SIM117
        with pytest.raises(OSError, match="in use"):
            outgoing.bind(("127.0.0.1", port + 1))


def test_a_worker_whose_second_port_is_taken_says_so_at_once():
    with ExitStack() as stack:
        port = reserve_pair(stack)
        stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
        refusal = hybrid("worker", "--port", str(port), ok=False)
    assert f"127.0.0.1:{port + 1}: Address already in use" in refusal and "--port" in refusal


def test_another_version_is_refused_by_name():
    with socket.create_server(("127.0.0.1", 0)) as other:
        threading.Thread(
            target=lambda: other.accept()[0].sendall(b"hybrid 9.9 with engine 1\n"), daemon=True
        ).start()
        refusal = hybrid("devices", "--workers", f"127.0.0.1:{other.getsockname()[1]}", ok=False)
    assert "hybrid 9.9 with engine 1" in refusal and "with engine 0.3.38" in refusal
    assert "not a worker's address" in hybrid("devices", "--workers", "http://box/", ok=False)
