# An ordinary LLaMA-Factory config. Only the command changes. Run it from the repository's root:
#   slimstep stand-in llamafactory-cli train examples/frameworks/llama_factory.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: full
template: default
dataset_dir: examples/frameworks
dataset: sums

use_apollo: true  # or use_galore
optim: adamw_torch  # LLaMA-Factory asks for this beside either.
learning_rate: 1.0e-4

max_steps: 20
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
logging_steps: 5
save_steps: 10
output_dir: runs/llama-factory
report_to: none
