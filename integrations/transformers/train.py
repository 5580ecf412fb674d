"""Prune DistilBERT for a few steps in the Trainer: python integrations/transformers/train.py

The eight made-up reviews only show the mechanics. Put a real data set in their place.
"""

from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from recipemgr import sparsity_report
from recipemgr.adapters.transformers import RecipeCallback

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = {
    "A warm and clever film.": 1,
    "I would happily watch it again.": 1,
    "The cast is wonderful.": 1,
    "Funny from start to finish.": 1,
    "A dull and clumsy film.": 0,
    "I wanted my evening back.": 0,
    "The plot makes no sense.": 0,
    "Two hours of tedium.": 0,
}

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)

recipe = RecipeCallback(Path(__file__).with_name("recipe.yaml"))
arguments = TrainingArguments(
    "runs/distilbert",
    num_train_epochs=recipe.manager.max_epochs,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_strategy="no",
)
data = [{**tokenizer(text), "label": label} for text, label in REVIEWS.items()]
trainer = Trainer(
    model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[recipe]
)
trainer.train()

print(sparsity_report(model))
classify = pipeline("text-classification", model=model.eval(), tokenizer=tokenizer)
for text in ("An absolute delight.", "A complete waste of time."):
    print(text, classify(text)[0]["label"])
