"""Stops a training run that cannot fit, before it has allocated anything."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from slimstep.cli.common.configs import outline, outline_of
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.formatting import format_bytes, note
from slimstep.cli.common.layout import ONE_RANK, RankLayout
from slimstep.cli.common.machine import DTYPES
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import savings
from slimstep.cli.plan.prediction import Predictor, Setup
from slimstep.cli.train.pretrained import Pretrained

# A prediction can be this far out, so only a larger excess is a reason to refuse.
_TOLERANCE = 0.1


def require_fit(
    settings: Settings,
    free: int | None,
    source: Pretrained | None = None,
    on_cpu: bool = True,
    layout: RankLayout = ONE_RANK,
) -> None:
    """`free` is what one rank can have."""
    if free is None or (source is None and upper_bound(settings) <= free):
        return
    predictor_in = partial(_predictor, settings, source, on_cpu)
    predictor = predictor_in(settings.dtype)
    setup = replace(_setup(settings), ddp=layout.size > 1 and layout.shards == 1)
    # For several ranks a lower bound, as if a copy's ranks shared all of its memory evenly.
    peak = predictor.predict(setup).peak(layout.micro_batch(settings)) // layout.shards
    if peak <= free:
        return
    needed, room = format_bytes(peak), format_bytes(free)
    if layout.size > 1:
        shortage = f"each rank needs at least {needed}, and {room} is free for it"
    else:
        shortage = f"this run needs about {needed}, and {room} is free"
    if peak * (1 - _TOLERANCE) <= free:
        note(f"warning: {shortage}; it may run out of memory")
        return
    if layout.size > 1:
        remedy = _remedy_for_ranks(settings, layout)
    else:
        remedy = _remedy(settings, predictor, predictor_in, int(free * (1 - _TOLERANCE)))
    raise CommandError(f"{shortage}: {remedy} (--no-memory-check starts it anyway)")


def _remedy_for_ranks(settings: Settings, layout: RankLayout) -> str:
    remedies = ["--fsdp in place of --dp"] * (layout.dp > 1)
    remedies += ["--checkpoint-activations"] * (not settings.checkpoint_activations)
    remedies += ["--dtype bf16"] * (settings.dtype == "fp32")
    return f"try {', '.join([*remedies, 'a smaller --batch'])} or more devices"


def upper_bound(settings: Settings) -> int:
    """Far above any prediction for a preset. It spares a small run the time that one takes."""
    size = MODELS[settings.model]
    layer = sum(rows * cols for rows, cols in size.layer_matrices())
    parameters = size.layers * layer + 2 * size.vocabulary * size.hidden
    per_token = (size.layers + 1) * (16 * size.hidden + 6 * size.feed_forward) + 4 * size.vocabulary
    return 4 * (8 * parameters + settings.batch * settings.seq_len * per_token)


def _predictor(
    settings: Settings, source: Pretrained | None, on_cpu: bool, dtype: str
) -> Predictor:
    if source is None:
        return Predictor(outline(settings.model, settings.seq_len, DTYPES[dtype]), settings.seq_len)
    model = outline_of(source.config, source.name, DTYPES[dtype])
    # Weights of the stored type are only mapped. Others are all converted before any is quantized.
    is_converted = on_cpu and source.config.dtype != DTYPES[dtype]
    loading_bytes = sum(param.nbytes for param in model.parameters()) if is_converted else 0
    return Predictor(model, settings.seq_len, on_cpu, loading_bytes)


def _setup(settings: Settings) -> Setup:
    chosen = {name: getattr(settings, name) for name in savings.SAVINGS}
    accumulate = 2 if settings.adaptive_batch else settings.accumulate  # More take no more memory.
    return Setup(settings.optimizer, settings.rank, accumulate, **chosen)


def _remedy(
    settings: Settings, predictor: Predictor, predictor_in: Callable[[str], Predictor], free: int
) -> str:
    """The flags to add. It keeps the type, the optimizer and the batch for as long as it can."""
    setup = _setup(settings)
    changes: list[str] = []
    given = savings.flags(setup)

    def attempt(batch: int) -> str | None:
        found = savings.mildest_fit(predictor, setup, batch, free)
        if found is None:
            return None
        added = [flag for flag in savings.flags(found) if flag not in given]
        if batch < settings.batch:
            added.append(f"--batch {predictor.predict(found).largest_batch(free)}")
        return f"it would fit with {' '.join(changes + added)}"

    remedy = attempt(settings.batch)
    if not remedy and settings.dtype == "fp32":
        predictor = predictor_in("bf16")
        changes.append("--dtype bf16")
        remedy = attempt(settings.batch)
    remedy = remedy or attempt(1)
    if not remedy and (setup.optimizer, setup.accumulate) != ("slim", 1):
        changes += ["--optimizer slim"] * (setup.optimizer != "slim")
        one_pass = "no --adaptive-batch" if settings.adaptive_batch else "--accumulate 1"
        changes += [one_pass] * (setup.accumulate > 1)
        setup = replace(setup, optimizer="slim", rank=None, accumulate=1)
        remedy = attempt(settings.batch) or attempt(1)
    return remedy or "it takes a smaller --model or a shorter --seq-len"
