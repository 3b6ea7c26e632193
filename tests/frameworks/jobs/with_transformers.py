import common
import torch
import transformers


class Sentences(common.Points):
    def __getitem__(self, index):
        x, label = common.point(index)
        return {"input_ids": (x.abs() * 100).long() % 50, "labels": torch.tensor(label)}


common.seed()
config = transformers.BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
network = transformers.BertForSequenceClassification(config)
arguments = transformers.TrainingArguments(
    "output",
    use_cpu=True,
    num_train_epochs=2,
    per_device_train_batch_size=common.BATCH,
    dataloader_num_workers=common.WORKERS,
    report_to="none",
    save_strategy="no",
)
trainer = transformers.Trainer(network, arguments, train_dataset=Sentences())
trainer.train()
common.report(network, trainer.evaluate(Sentences())["eval_loss"])
