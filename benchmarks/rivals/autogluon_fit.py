"""Fit AutoGluon for `benchmarks.automl`, in its own environment. Arguments: TABLE PREDICTIONS EPOCHS BATCH_SIZE."""

import sys
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

if __name__ == "__main__":
    table_path, predictions_path, epoch_count, batch_size = sys.argv[1:]
    posts = pd.read_csv(table_path, keep_default_na=False)
    train, dev, test = (posts[posts["split"] == split] for split in ("train", "dev", "test"))
    columns = ["text", "image", "label"]
    model_directory = Path(table_path).with_name("autogluon")
    predictor = MultiModalPredictor(label="label", eval_metric="f1_macro", path=str(model_directory))
    predictor.fit(
        train[columns],
        tuning_data=dev[columns],
        column_types={"text": "text", "image": "image_path"},
        hyperparameters={
            "model.names": ["hf_text", "timm_image", "fusion_mlp"],
            "model.hf_text.checkpoint_name": "google-bert/bert-base-uncased",
            "model.hf_text.text_trivial_aug_maxscale": 0,  # Text augmentation would download WordNet.
            "model.timm_image.checkpoint_name": "resnet50.a1_in1k",
            "optim.max_epochs": int(epoch_count),
            "env.batch_size": int(batch_size),
        },
    )
    test[["id"]].assign(prediction=predictor.predict(test[columns[:2]])).to_csv(predictions_path, index=False)
