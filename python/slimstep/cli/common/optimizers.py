"""Our optimizers by their command-line names. A new row appears in train, plan and bench."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import slimstep

ModelOrGroups = torch.nn.Module | list[dict[str, Any]]
Builder = Callable[[ModelOrGroups, float, int | None], torch.optim.Optimizer]


@dataclass(frozen=True)
class Recipe:
    """How to build an optimizer, and the settings it gets unless the user gives others."""

    build: Builder
    lr: float
    # A number is part of the method, a function of the hidden size is a default that --rank
    # overrides, and None means that nothing is projected.
    rank: int | Callable[[int], int] | None = None
    # The row of peers.PEERS that this one is measured against.
    peer: str | None = None
    # The module that must be installed for it.
    needs: str = "torch"
    # `lr` is for fresh weights, and would wipe out what a pretrained model knows.
    fine_tuning_lr: float = 3e-4
    # In pre-training, embeddings, the head and vectors get this many times `lr`.
    embedding_factor: float = 1
    # The kinds of device that it has kernels for.
    devices: tuple[str, ...] = ("cpu", "cuda")
    # Whether `bench` gives it int8 weights.
    int8_weights: bool = False

    def default_rank(self, hidden: int) -> int | None:
        return self.rank(hidden) if callable(self.rank) else self.rank

    def code(self, rank: int | None, is_fine_tuning: bool) -> str:
        """The Python expression that builds one of our optimizers for a `model`, and its use."""
        assert isinstance(self.build, _Ours)
        projection = {"rank": rank} if callable(self.rank) else {}
        rates = [(self.lr, "to pre-train"), (self.fine_tuning_lr, "to fine-tune")]
        (lr, use), (other_lr, other_use) = rates[::-1] if is_fine_tuning else rates
        keywords = {"lr": lr, **projection, **self.build.options}
        listed = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        call = f"slimstep.{self.build.class_name}(model, {listed})".replace("'", '"')
        return f"{call}  # {use}; lr={other_lr!r} {other_use}"


def quarter_rank(hidden: int) -> int:
    return hidden // 4


def apollo_rank(hidden: int) -> int:
    """A quarter of the hidden size, but 256 from LLaMA-7B up."""
    return 256 if hidden >= 4096 else quarter_rank(hidden)


@dataclass(frozen=True)
class _Ours:
    class_name: str
    options: dict[str, Any]

    def __call__(self, params: ModelOrGroups, lr: float, rank: int | None) -> torch.optim.Optimizer:
        projection = {} if rank is None else {"rank": rank}
        # The classes' default decays differ, which would blur a comparison between them.
        optimizer: torch.optim.Optimizer = getattr(slimstep, self.class_name)(
            params, lr=lr, weight_decay=0.0, **projection, **self.options
        )
        return optimizer


def ours(class_name: str, **options: Any) -> Builder:
    return _Ours(class_name, options)


# With these, Adafactor obeys a learning rate and its schedule as the others do.
ADAFACTOR_AS_ADAM = {"relative_step": False, "scale_parameter": False}

OPTIMIZERS = {
    "slim": Recipe(
        ours("Slim"), 2e-3, None, "torch-adafactor", fine_tuning_lr=1e-4, embedding_factor=10
    ),
    "apollo-mini": Recipe(ours("APOLLOMini"), 1e-2, 1, "apollo-torch-mini"),
    "apollo": Recipe(ours("APOLLOAdamW", proj="random"), 1e-2, apollo_rank, "apollo-torch"),
    "apollo-sketch": Recipe(ours("APOLLOAdamW", proj="sketch"), 1e-2, apollo_rank, "apollo-torch"),
    "apollo-svd": Recipe(ours("APOLLOAdamW", proj="svd"), 1e-2, apollo_rank, "apollo-torch"),
    "galore": Recipe(ours("GaLoreAdamW"), 1e-2, quarter_rank, "galore-torch"),
    "galore-8bit": Recipe(ours("GaLoreAdamW8bit"), 1e-2, quarter_rank, "galore-torch-8bit"),
    "galore-adafactor": Recipe(
        ours("GaLoreAdafactor", **ADAFACTOR_AS_ADAM), 1e-2, quarter_rank, "galore-torch-adafactor"
    ),
    "adamw": Recipe(ours("AdamW"), 2e-3, None, "torch-adamw", fine_tuning_lr=1e-4),
    "adamw-8bit": Recipe(ours("AdamW8bit"), 2e-3, None, "bitsandbytes-8bit", fine_tuning_lr=1e-4),
    "scs-adamw": Recipe(ours("SCSAdamW"), 2e-3, fine_tuning_lr=1e-4),
}
