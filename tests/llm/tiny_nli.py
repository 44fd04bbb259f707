"""A tiny, randomly initialised NLI model."""

from tests import tiny


def save_nli_model(directory, class_names=("entailment", "not_entailment")):
    import torch
    import transformers

    encoder, tokenizer = tiny.create_components("deberta")
    encoder.config.update({"id2label": dict(enumerate(class_names)), "initializer_range": 0.3})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.DebertaV2ForSequenceClassification(encoder.config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
