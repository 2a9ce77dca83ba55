"""A plugin for axolotl. A config names it under `plugins`, as `slimstep.hf.axolotl.Plugin`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

import slimstep


class Settings(BaseModel):
    """The config's key `slimstep`, which axolotl checks against this class."""

    slimstep: dict[str, Any] | None = None


class Plugin(BasePlugin):  # type: ignore[misc]
    """Trains with Slim, in place of the config's `optimizer`.

    Under the config's key `slimstep`, `optimizer` names another of slimstep's classes, and
    `in_backward` and all other keys go to `slimstep.hf.optimizer_cls_and_kwargs`.
    """

    def get_input_args(self) -> str:
        return f"{__name__}.{Settings.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        for key in ("embedding_lr", "embedding_lr_scale", "lr_groups", "loraplus_lr_ratio"):
            if cfg.get(key):
                raise ValueError(f"slimstep's plugin has one learning rate: remove {key}")
        options = dict(cfg.get("slimstep") or {})
        name = options.pop("optimizer", "Slim")
        trainer.optimizer_cls_and_kwargs = slimstep.hf.optimizer_cls_and_kwargs(
            trainer.args, getattr(slimstep, name, name), **options
        )
