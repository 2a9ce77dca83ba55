"""Stops a training run that cannot fit, before it has allocated anything."""

from dataclasses import replace
from functools import cache, partial

from slimstep.cli.common.configs import outline, outline_of
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.formatting import format_bytes, note
from slimstep.cli.common.layout import ONE_RANK, RankLayout
from slimstep.cli.common.machine import DTYPES
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import savings
from slimstep.cli.plan.prediction import Predictor, Setup
from slimstep.cli.plan.remedy import remedy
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
    predictor_in = cache(partial(_predictor, settings, source, on_cpu))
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
        advice = _remedy_for_ranks(settings, layout)
    else:
        advice = remedy(setup, settings, predictor_in, int(free * (1 - _TOLERANCE)))
    raise CommandError(f"{shortage}: {advice} (--no-memory-check starts it anyway)")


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
