"""The settings to plan with: what the user asked for, checked, and defaults for the rest."""

from planner.errors import HybridError
from planner.model import Model
from planner.plan import Settings, Speculation
from planner.request import Request

AGENT_CONTEXT = 32_768
SMALLEST_CONTEXT = 2048
LARGEST_DEFAULT_CONTEXT = 131_072
DEFAULT_SLOTS = 4
MAX_SLOTS = 256  # the engine's limit on sequences
LARGEST_EMBEDDING_CONTEXT = 8192
KV_BLOCK_VALUES = 32
VOCABULARY_SLACK = 128  # the engine lets a draft model's vocabulary differ by this many tokens


def first_settings(model: Model, request: Request) -> Settings:
    embeddings = request.embeddings or model.embeds
    default_context = LARGEST_EMBEDDING_CONTEXT if model.embeds else AGENT_CONTEXT
    context = request.context or min(model.trained_context, default_context)
    # The engine must see a text to embed in one micro-batch.
    micro_batch = min(context, LARGEST_EMBEDDING_CONTEXT if model.embeds else 2048) if embeddings else 512
    micro_batch = request.micro_batch or min(micro_batch, request.batch or micro_batch)
    settings = Settings(
        context=context,
        slots=request.slots or 1,
        kv_type=request.kv_type or "f16",
        flash_attention=request.flash_attention is not False,
        batch=micro_batch if embeddings else request.batch or max(2048, micro_batch),
        micro_batch=micro_batch,
        speculation=request.speculation or _speculation(model, request, embeddings),
        draft_tokens=request.draft_tokens or 3,
        embeddings=embeddings,
    )
    _require_runnable(model, request, settings)
    return settings


def _speculation(model: Model, request: Request, embeddings: bool) -> Speculation:
    return "draft" if request.draft else "mtp" if model.mtp_layers and not embeddings else "off"


def smaller(settings: Settings, request: Request) -> list[Settings]:
    """What to try if `settings` does not fit. A context that the user chose is never shrunk."""
    contexts = [] if request.context else [settings.context >> n for n in range(1, 8)]
    return [settings.but(context=context) for context in contexts if context >= SMALLEST_CONTEXT]


def larger(settings: Settings, model: Model, request: Request) -> list[Settings]:
    """What to grow into while there is room: more requests at once, then longer ones."""
    steps = [settings]
    while not request.slots and steps[-1].slots < DEFAULT_SLOTS:
        steps.append(steps[-1].but(slots=steps[-1].slots * 2))
    longest = min(model.trained_context, LARGEST_DEFAULT_CONTEXT)
    while not request.context and not model.embeds and steps[-1].context < longest:
        steps.append(steps[-1].but(context=min(longest, steps[-1].context * 2)))
    return steps[1:]


def _require_runnable(model: Model, request: Request, settings: Settings) -> None:
    if settings.context > model.trained_context:
        raise HybridError(
            f"{model.name} was trained for {model.trained_context:,} tokens, not {settings.context:,}.",
            f"Use --ctx {model.trained_context} or less.",
        )
    if settings.micro_batch > settings.batch:
        raise HybridError(f"--micro-batch {settings.micro_batch} is larger than --batch {settings.batch}.")
    if settings.slots > settings.batch:
        raise HybridError(f"--parallel {settings.slots} needs a --batch of at least that many tokens.")
    if settings.kv_type.startswith("q"):
        if not settings.flash_attention:
            raise HybridError(
                f"A {settings.kv_type} KV cache needs flash attention.", "Drop --no-flash-attn."
            )
        if model.head_size % KV_BLOCK_VALUES:
            raise HybridError(
                f"A {settings.kv_type} KV cache needs heads that are a multiple of {KV_BLOCK_VALUES} wide, "
                f"and those of {model.name} are {model.head_size}.",
                "Use --kv-type f16.",
            )
    _require_speculation(model, request.draft, settings)


def _require_speculation(model: Model, draft: Model | None, settings: Settings) -> None:
    if settings.speculation != "off" and model.embeds:
        raise HybridError(f"{model.name} is an embedding model, so it has nothing to speculate on.")
    if settings.speculation == "mtp" and not model.mtp_layers:
        raise HybridError(f"{model.name} has no MTP layers.", "Use --speculate ngram, or --draft MODEL.")
    if (settings.speculation == "draft") != bool(draft):
        raise HybridError(
            "--speculate draft and --draft MODEL go together.", "--draft MODEL alone is enough."
        )
    if draft and abs(draft.vocabulary - model.vocabulary) > VOCABULARY_SLACK:
        raise HybridError(
            f"{draft.name} cannot draft for {model.name}: their vocabularies have {draft.vocabulary:,} and "
            f"{model.vocabulary:,} tokens.",
            "Choose a smaller model of the same family.",
        )
