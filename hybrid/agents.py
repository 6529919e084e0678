"""The settings that point a coding agent at a server, given in ways that write to none of its files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from planner.common.errors import HybridError

KEY_VARIABLE = "HYBRID_API_KEY"
NO_KEY = "none"  # the agents insist on one
PATIENCE_MS = 3_600_000  # a CPU may take many minutes over a first prompt
MAX_OUTPUT_TOKENS, OUTPUT_SHARE = 32_000, 1 / 4
COMPACT_SHARE = 0.8
KEPT_AFTER_SUMMARY = 2000  # tokens. The turns that OpenCode moves behind its summary are computed again.
PROVIDER = "hybrid"
# With this header, a request is kept in the disk cache although it says `"store": false`.
DISK_CACHE_HEADER, DISK_CACHE_ALLOWED = "Hybrid-Disk-Cache", "allow"


@dataclass(frozen=True)
class Target:
    url: str
    """Without /v1."""
    model: str
    context: int
    key: str | None
    contexts: Mapping[str, int] = field(default_factory=dict)
    """Of all the server's models that chat, by name."""


def output_tokens(context: int) -> int:
    """Agents keep this much of the context free."""
    return min(MAX_OUTPUT_TOKENS, int(context * OUTPUT_SHARE))


@dataclass(frozen=True)
class Settings:
    env: Mapping[str, str]
    key_variable: str
    """Where the agent reads the key. It is never among the arguments, which other users can see."""
    arguments: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()
    """Variables that would send this server another's credentials."""


@dataclass(frozen=True)
class Agent:
    package: str
    """On npm."""
    smallest_context: int
    """Below this, its own instructions and its reserve leave so little that it compacts again and again."""
    settings: Callable[[Target, Mapping[str, str]], Settings]
    """Takes the user's environment too."""


def _claude(target: Target, _: Mapping[str, str]) -> Settings:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"))
    limits = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS")
    env = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output_tokens(target.context)),
        **dict.fromkeys(limits, str(PATIENCE_MS)),
        **dict.fromkeys(clouds, "0"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The `env` of a settings file outranks the environment, and --settings outranks the user's files.
    arguments = ("--settings", json.dumps({"env": env}))
    return Settings(env, "ANTHROPIC_AUTH_TOKEN", arguments, ("ANTHROPIC_API_KEY",))


def _codex(target: Target, _: Mapping[str, str]) -> Settings:
    provider = {
        "name": PROVIDER,
        "base_url": f"{target.url}/v1",
        "env_key": KEY_VARIABLE,
        "wire_api": "responses",
        "stream_idle_timeout_ms": PATIENCE_MS,
        f"http_headers.{DISK_CACHE_HEADER}": DISK_CACHE_ALLOWED,
    }
    values = {
        "model": target.model,
        "model_provider": PROVIDER,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": int(target.context * COMPACT_SHARE),
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
    }
    # A value is TOML, whose strings and integers JSON can write.
    pairs = (("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in values.items())
    return Settings({}, KEY_VARIABLE, tuple(word for pair in pairs for word in pair))


def _opencode(target: Target, environment: Mapping[str, str]) -> Settings:
    variable, model = "OPENCODE_CONFIG_CONTENT", f"{PROVIDER}/{target.model}"
    options = {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}", "timeout": False}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options | dict.fromkeys(("headerTimeout", "chunkTimeout"), PATIENCE_MS),
        "models": {
            name: {"limit": {"context": context, "output": output_tokens(context)}}
            for name, context in {target.model: target.context, **target.contexts}.items()
        },
    }
    try:
        own: dict[str, Any] = json.loads(environment.get(variable) or "{}")
        providers = own.get("provider", {}) | {PROVIDER: provider}
    except (ValueError, AttributeError, TypeError) as error:
        raise HybridError(
            f"{variable} is set, and is not a JSON object.", "Correct it or unset it."
        ) from error
    config = (
        {"compaction": {"preserve_recent_tokens": KEPT_AFTER_SUMMARY}}
        | own
        | {"model": model, "small_model": model, "provider": providers}
    )
    return Settings({variable: json.dumps(config)}, KEY_VARIABLE)


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", 65_536, _claude),
    "codex": Agent("@openai/codex", 24_576, _codex),
    "opencode": Agent("opencode-ai", 24_576, _opencode),
}
"""By command."""


def agent_of(user_agent: str) -> str:
    """Its command, or "" for any other client."""
    return next((name for name in AGENTS if user_agent.lower().startswith(name)), "")
