"""Fine-tunes a model with TRL, first on recorded responses and then on preference pairs.

    pip install trl
    relay convert --score correct=true --to trl -o sft.jsonl
    relay convert --to preference --reward correct -o dpo.jsonl
    python train_with_trl.py sft.jsonl dpo.jsonl

The default model is small enough for a CPU, but its chat template does not render tool calls.
"""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sft_file", help="the output of --to trl")
parser.add_argument("dpo_file", help="the output of --to preference")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-steps", type=int, default=-1, help="for each trainer (default: all)")
options = parser.parse_args()

sft_dataset = load_dataset("json", data_files=options.sft_file, split="train")
dpo_dataset = load_dataset("json", data_files=options.dpo_file, split="train")

settings = {
    "max_steps": options.max_steps,
    "max_length": None,  # TRL's default truncates rows to 1,024 tokens.
    "bf16": torch.cuda.is_available(),
    "report_to": "none",
}
tokenizer = AutoTokenizer.from_pretrained(options.model)

sft_trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"),
    args=SFTConfig("sft-model", **settings),
    train_dataset=sft_dataset,
    processing_class=tokenizer,
)
labels = sft_trainer.train_dataset[0]["labels"]
print("First target:", repr(tokenizer.decode([label for label in labels if label != -100])))
print("SFT loss:", sft_trainer.train().training_loss)
sft_trainer.save_model()

dpo_trainer = DPOTrainer(
    "sft-model",
    args=DPOConfig("dpo-model", **settings),
    train_dataset=dpo_dataset,
    processing_class=tokenizer,
)
print("DPO loss:", dpo_trainer.train().training_loss)
dpo_trainer.save_model()
