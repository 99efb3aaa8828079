"""Teach a small public model whether a sum is right, with Hugging Face's Trainer. One line makes it elastic."""

import argparse
import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import elasticjob

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a folder")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # so that any two runs can be compared
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2, **no_dropout)
for name, parameter in model.named_parameters():  # the last layer is enough, and quick on a CPU
    parameter.requires_grad = any(part in name for part in ("layer.5", "pooler", "classifier"))

sums = [(a, b, a + b + error) for a in range(10) for b in range(10) for error in (0, 10)]
data = [{**tokenizer(f"{a} plus {b} is {total}"), "labels": int(a + b == total)} for a, b, total in sums]

settings = TrainingArguments(
    output_dir=os.environ.get("ELASTICJOB_CHECKPOINT_DIR", "checkpoints"),
    num_train_epochs=args.epochs,
    per_device_train_batch_size=8,
    learning_rate=5e-4,
    save_steps=100,
    save_total_limit=3,
    logging_steps=5,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model=model, args=settings, train_dataset=data, processing_class=tokenizer)
elasticjob.attach(trainer, global_batch=20)
trainer.train()
