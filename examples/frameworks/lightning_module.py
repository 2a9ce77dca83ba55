"""Fine-tunes a language model under Lightning, with Lightning's accumulation and clipping."""

import argparse
from pathlib import Path

import datasets
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import slimstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=str(Path(__file__).with_name("sums.jsonl")))
parser.add_argument("--out", default="runs/lightning")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--in-backward", action="store_true", help="hold no gradients")
parser.add_argument("--resume", metavar="CHECKPOINT", help="such as runs/lightning/epoch=0.ckpt")
flags = parser.parse_args()


class Tuner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(flags.model, dtype=torch.float32).train()

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = slimstep.Slim(self, lr=flags.lr)
        if flags.in_backward:
            optimizer.step_in_backward(
                self.trainer.accumulate_grad_batches,
                approx_max_grad_norm=self.trainer.gradient_clip_val,
                hold_gradients=False,
            )
        return optimizer


tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
rows = datasets.Dataset.from_json(flags.data)
batches = torch.utils.data.DataLoader(
    [tokenizer(f"{it['instruction']} {it['output']}") for it in rows],
    batch_size=4,
    collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer = lightning.Trainer(
    default_root_dir=flags.out,
    devices=1,
    max_epochs=flags.epochs,
    accumulate_grad_batches=3,
    gradient_clip_val=1.0,
    logger=lightning.pytorch.loggers.CSVLogger(flags.out),
    callbacks=ModelCheckpoint(flags.out, "{epoch}", save_top_k=-1),
)
trainer.fit(Tuner(), batches, ckpt_path=flags.resume)
