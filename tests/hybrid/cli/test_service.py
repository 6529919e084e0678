"""`hybrid service`, with a systemctl that notes what it is asked."""

import os
import shutil
import subprocess

import pytest

from tests.support.serving import hybrid


@pytest.fixture
def env(tmp_path):
    (tmp_path / "systemctl").write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/asked\nexit ${{FAILS:-0}}')
    (tmp_path / "systemctl").chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.defpath}", "XDG_CONFIG_HOME": str(tmp_path), "HYBRID_API_KEY": 'a"$b'}


def test_install_and_uninstall(env, tmp_path):
    (config := tmp_path / '100% "$HOME".toml').write_text("port = 9000")
    hybrid("service", "install", "--config", config, env=env)
    unit, variables = (tmp_path / f"systemd/user/hybrid.{suffix}" for suffix in ("service", "env"))
    assert '100%% \\x22$$HOME\\x22.toml"' in unit.read_text() and "API_KEY" not in unit.read_text()
    assert variables.stat().st_mode & 0o777 == 0o600 and 'HYBRID_API_KEY="a\\"\\$b"' in variables.read_text()
    assert (
        (tmp_path / "asked")
        .read_text()
        .endswith("--user enable hybrid.service\n--user restart hybrid.service\n")
    )
    if analyze := shutil.which("systemd-analyze"):
        subprocess.run([analyze, "verify", unit], check=True)
    hybrid("service", "uninstall", env=env)
    assert not list(unit.parent.iterdir()) and config.exists()


def test_a_mistake_changes_nothing(env, tmp_path):
    (config := tmp_path / "hybrid.toml").write_text("prot = 9000")
    assert "The nearest is port" in hybrid("service", "install", "--config", config, env=env, ok=False)
    assert "WSL2" in hybrid("service", "install", env=env | {"FAILS": "1"}, ok=False)
    assert "cannot name a unit" in hybrid("service", "install", "--name", "../x", env=env, ok=False)
    assert not (tmp_path / "systemd").exists()
    (unit := tmp_path / "systemd/user/hybrid.service").parent.mkdir(parents=True)
    unit.write_text("mine")
    assert all("is not hybrid's" in hybrid("service", x, env=env, ok=False) for x in ("install", "uninstall"))
    assert unit.read_text() == "mine"
