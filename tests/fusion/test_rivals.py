"""MemeCLIP and Fakefind, on tiny encoders."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from stancelab import predict, train
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.models.fakefind import SequenceBranch
from tests import tiny

MEMECLIP = {"text_encoder": "clip", "image_encoder": "clip", "hidden": 32}
FAKEFIND = {"text_encoder": "bert", "image_encoder": "resnet", "hidden": 16, "filters": 4}


def test_memeclip_follows_its_equations(create_model, create_batch):
    model = create_model("memeclip", **MEMECLIP)
    batch = create_batch(model)

    def adapt_vectors(projection, vectors):
        projected = projection.linear(vectors)
        down, up = projection.adapter[0].weight, projection.adapter[2].weight
        return functional.normalize(0.2 * ((projected @ down.T).relu() @ up.T).relu() + 0.8 * projected)

    text = adapt_vectors(model.text_projection, model.text_encoder(batch["text"]))
    image = adapt_vectors(model.image_projection, model.image_branch(batch["image"]))
    features = model.head[1](text * image).relu()
    expected = 30 * functional.cosine_similarity(features[:, None], model.classifier.weight, dim=-1)
    torch.testing.assert_close(model(batch).logits, expected)
    assert not any(parameter.requires_grad for encoder in model.encoders for parameter in encoder.parameters())


def test_memeclip_classifier_starts_from_the_label_names(create_model):
    model = create_model("memeclip", **MEMECLIP)
    embedding = model.text_encoder(model.text_encoder.create_column([TextInput(text="against")]).collate([0]))
    similarities = functional.cosine_similarity(model.text_projection.linear(embedding), model.classifier.weight)
    assert [similarity > 0.99999 for similarity in similarities.tolist()] == [
        label == "against" for label in tiny.LABELS
    ]


def test_fakefind_sequence_branch_equals_a_bidirectional_gru_on_the_unpadded_row():
    torch.manual_seed(0)
    branch, reference = SequenceBranch(5, 8), nn.GRU(8, 4, bidirectional=True)
    backward_weights = {f"{name}_reverse": value for name, value in branch.backward_gru.state_dict().items()}
    reference.load_state_dict(branch.forward_gru.state_dict() | backward_weights)
    embeddings = torch.randn(2, 7, 5)
    states = branch.convolution(embeddings[0, :4].T).relu().T
    _, expected = reference(4 * branch.attention(states).softmax(0) * states)
    outputs = branch(embeddings, torch.tensor([4, 0]))
    torch.testing.assert_close(outputs[0], expected.flatten())
    assert outputs[1].isfinite().all()


@pytest.mark.parametrize(
    ("model", "settings"), [("memeclip", MEMECLIP), ("fakefind", FAKEFIND)], ids=["memeclip", "fakefind"]
)
def test_model_learns_from_the_target_and_the_image_and_predicts_after_loading(posts_file, encoders, model, settings):
    images = pd.DataFrame({"image": ["images/0.png", "images/11.png"] * 2, "target": ["trams"] * 2 + ["cars"] * 2})
    posts = images.assign(text="one", label=["favor", "neutral", "against", "neutral"])
    table = pd.concat([*[posts.assign(split="train")] * 4, posts.assign(split="dev"), posts.assign(split="test")])
    settings = settings | {name: encoders(value) for name, value in settings.items() if name.endswith("encoder")}
    run = train(table, model, settings=settings | {"lr_text": 3e-3, "lr_head": 1e-2, "epochs": 20, "batch_size": 8})
    assert predict(run, posts.drop(columns="label")).table["prediction"].tolist() == posts["label"].tolist()
