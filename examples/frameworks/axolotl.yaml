# Run it from the repository's root: axolotl train examples/frameworks/axolotl.yaml
plugins:
  - slimstep.hf.axolotl.Plugin
slimstep:  # Optional. Any other key is an option of the optimizer.
  optimizer: Slim
  in_backward: true

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: examples/frameworks/sums.jsonl
    type: alpaca
sequence_len: 128
learning_rate: 1.0e-4
fp16: false  # Without bf16, axolotl would choose fp16, which cannot step in backward.

max_steps: 20
micro_batch_size: 2
gradient_accumulation_steps: 2
logging_steps: 5
save_steps: 10
output_dir: runs/axolotl
