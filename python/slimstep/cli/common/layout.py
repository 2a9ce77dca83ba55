"""How a run is spread over its ranks, and which spreads are refused."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.launch import Launch
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.settings import Settings

RADIUS_OPTIMIZERS = ("adamw", "adamw-8bit")


@dataclass(frozen=True)
class RankLayout:
    """Each field is the flag of the same name. It changes a run's result only by rounding."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.shards

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the model."""
        return self.fsdp * self.tp * self.pp

    @property
    def data_ranks(self) -> int:
        """How many ranks share one batch."""
        return self.dp * self.fsdp

    @property
    def can_step_in_backward(self) -> bool:
        """DDP averages gradients only as backward ends, and a pipeline interleaves its passes."""
        return self.pp == 1 and (self.dp == 1 or self.shards > 1)

    def flags(self, *names: str) -> str:
        sizes = {name: size for name, size in asdict(self).items() if name in names or not names}
        return " ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1)

    def micro_batch(self, settings: Settings) -> int:
        """Sequences in one pass on one rank. A pipeline cuts them until each stage has work."""
        own = settings.batch // self.data_ranks
        most = own * settings.accumulate // self.pp
        return next(rows for rows in range(min(own, most), 0, -1) if own % rows == 0)


ONE_RANK = RankLayout()


def torchrun_command(size: int, arguments: Sequence[str]) -> str:
    return shlex.join(["torchrun", "--nproc-per-node", str(size), "-m", "slimstep", *arguments])


def require_launch(
    given: dict[str, int], radius: bool, launch: Launch, arguments: Sequence[str]
) -> None:
    size = math.prod(given.values())
    if not launch.by_torchrun and (size > 1 or radius):
        flags = RankLayout(**given).flags() or "--radius"
        command = torchrun_command(size if given else 2, arguments)
        raise CommandError(f"{flags} needs a process for each rank, so start it as: {command}")


def choose(given: dict[str, int], size: int, saved: RankLayout | None = None) -> RankLayout:
    """--dp takes the ranks that the other flags leave. A resumed run keeps its layout if it can."""
    if not given and saved and saved.size == size:
        return saved
    product = math.prod(given.values())
    if size % product or ("dp" in given and product != size):
        flags = " ".join(f"--{name} {value}" for name, value in given.items())
        raise CommandError(
            f"{flags} takes {product} rank{'s' * (product > 1)}, and torchrun started {size}: "
            "--dp, --fsdp, --tp and --pp must multiply to that"
        )
    return RankLayout(**{"dp": size // product, **given})


def require_supported(layout: RankLayout, settings: Settings, config: Any = None) -> None:
    """`config` is that of a pretrained model."""
    _require_combinable(layout, settings)
    if settings.batch % layout.data_ranks:
        raise CommandError(
            f"--batch {settings.batch} does not divide among the {layout.data_ranks} ranks of "
            f"{layout.flags('dp', 'fsdp')}: give a multiple of {layout.data_ranks}"
        )
    sequences = settings.batch // layout.data_ranks * settings.accumulate
    if sequences < layout.pp:
        raise CommandError(
            f"--pp {layout.pp} needs {layout.pp} micro-batches, and a step gives each pipeline "
            f"{sequences} sequence{'s' * (sequences > 1)}: raise --batch or --accumulate"
        )
    if layout.tp * layout.pp > 1:
        if config is None:
            config = MODELS[settings.model].config(settings.seq_len)
        _require_divisible_model(layout, settings.model, config)


def _require_combinable(layout: RankLayout, settings: Settings) -> None:
    if settings.radius is not None:
        if layout.shards > 1:
            raise CommandError(
                f"--radius works with --dp alone, and not with {layout.flags('fsdp', 'tp', 'pp')}"
            )
        if settings.optimizer not in RADIUS_OPTIMIZERS:
            raise CommandError(
                f"--radius picks what to send by AdamW's updates: give --optimizer "
                f"{' or '.join(RADIUS_OPTIMIZERS)}, not {settings.optimizer}"
            )
    if settings.adaptive_batch is not None:
        for flags in (
            layout.flags("fsdp", "tp", "pp"),
            "--accumulate" * (settings.accumulate > 1),
            "--step-in-backward" * settings.step_in_backward,
            "--radius" * (settings.radius is not None),
        ):
            if flags:
                raise CommandError(
                    "--adaptive-batch counts the micro-batches by their whole gradients, so it "
                    f"cannot work with {flags}"
                )
    if settings.no_hold_gradients and not settings.step_in_backward:
        raise CommandError("--no-hold-gradients needs --step-in-backward")
    others = layout.flags() or "--radius" * bool(settings.radius)
    if settings.int8_weights and others:
        raise CommandError(f"--int8-weights works in one process only, and not with {others}")
    if settings.step_in_backward and (settings.radius or not layout.can_step_in_backward):
        raise CommandError(
            f"--step-in-backward works in one process, or with --fsdp or --tp, and not with "
            f"{layout.flags('pp') or others}"
        )


def _require_divisible_model(layout: RankLayout, name: str, config: Any) -> None:
    if config.model_type != "llama":
        raise CommandError(
            f"{layout.flags('tp', 'pp')} can split only a LLaMA, and {name} is a "
            f"{config.model_type} model: use --fsdp"
        )
    if layout.pp > 1 and config.tie_word_embeddings:
        raise CommandError(
            f"--pp {layout.pp} would part the embedding of {name} from the head that is tied "
            "to it: use --fsdp or --tp"
        )
    for flag, parts, count, what in (
        ("--tp", layout.tp, config.num_attention_heads, "attention heads"),
        ("--tp", layout.tp, config.num_key_value_heads, "key-value heads"),
        ("--tp", layout.tp, config.intermediate_size, "feed-forward units"),
        ("--pp", layout.pp, config.num_hidden_layers, "layers"),
    ):
        if count % parts:
            raise CommandError(f"{flag} {parts} does not divide the {count} {what} of {name}")
