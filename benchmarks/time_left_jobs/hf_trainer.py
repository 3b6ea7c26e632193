"""Hugging Face's Trainer, with an evaluation after each epoch."""

import torch
import transformers


def sentences(count):
    return [{"input_ids": torch.randint(500, (32,)), "labels": n % 2} for n in range(count)]


config = transformers.BertConfig(
    vocab_size=500,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=256,
)
arguments = transformers.TrainingArguments(
    "output", use_cpu=True, num_train_epochs=5, eval_strategy="epoch", save_strategy="no"
)
model = transformers.BertForSequenceClassification(config)
trainer = transformers.Trainer(
    model, arguments, train_dataset=sentences(2800), eval_dataset=sentences(800)
)
trainer.train()
