"""slimstep's optimizers under transformers' `Trainer`, from the `TrainingArguments` you have."""

from slimstep.hf._optimizers import create_optimizer, optimizer_cls_and_kwargs

__all__ = ["create_optimizer", "optimizer_cls_and_kwargs"]
