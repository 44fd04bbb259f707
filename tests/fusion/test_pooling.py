import pytest
import torch
import transformers

from stancelab.backend import device
from stancelab.fusion.encoders import text
from stancelab.fusion.inputs.tokenization import TextInput
from stancelab.fusion.models.auto import pooling
from stancelab.fusion.models.auto.pooling import MeanPoolingEncoder
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings

INPUTS = [TextInput("", words) for words in ("one", "two three four", "yes no", "one two", "five six seven eight yes")]


@pytest.fixture
def create_encoder(encoders, tmp_path, cache):
    """Return an encoder of six layers, pooled at the fourth and the fifth, and the complete model."""

    def create(architecture):
        config = transformers.AutoConfig.from_pretrained(encoders(architecture), num_hidden_layers=6)
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config).eval()
        for component in model, transformers.AutoTokenizer.from_pretrained(encoders(architecture)):
            component.save_pretrained(tmp_path / architecture)
        settings = Settings(text_encoder=str(tmp_path / architecture), mixed_precision=False)
        return MeanPoolingEncoder(settings, SharedResources(cache), (2 / 3, 5 / 6)).eval(), model

    return create


def encode(encoder):
    return encoder(encoder.create_column(INPUTS).collate(range(len(INPUTS)))).cpu()


def encode_uncached(encoder):
    with encoder.resources.disable_caching():
        return encode(encoder)


def take_step(encoder, learning_rate):
    encode(encoder)[:, 0].sum().backward()
    torch.optim.SGD(encoder.parameters(), learning_rate).step()


@pytest.mark.parametrize("architecture", ["deberta", "bert", "roberta", "distilbert", "albert"])
def test_a_padded_batch_gets_the_means_of_the_complete_model(create_encoder, architecture):
    encoder, model = create_encoder(architecture)
    outputs = encode_uncached(encoder), encode(encoder), encode(encoder.create_trainable_copy())
    for sequence, padded, cached, tuned in zip(encoder.builder.build_sequences(INPUTS), *outputs, strict=True):
        states = model(torch.tensor([sequence.ids]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[4][0].mean(0), states[5][0].mean(0)])
        torch.testing.assert_close([padded, cached, tuned], [expected, expected, expected[32:]], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("architecture", ["deberta", "bert", "albert"])
def test_training_the_copy_leaves_the_frozen_encoder_unchanged(create_encoder, architecture):
    encoder, _ = create_encoder(architecture)
    initial, tuned = encode_uncached(encoder), encoder.create_trainable_copy()
    take_step(tuned, 0.1)
    assert torch.equal(encode_uncached(encoder), initial)
    assert not torch.allclose(encode(tuned), initial[:, 32:], atol=1e-3)
    trained_layers = {name.split(".")[3] for name, parameter in tuned.named_parameters() if parameter.requires_grad}
    assert architecture == "albert" or trained_layers == {"2", "3", "4"}


@pytest.mark.parametrize(("capacity", "recomputed_count"), [(0, len(INPUTS)), (1e6, 0)])
def test_stored_states_are_reused_and_change_nothing(create_encoder, monkeypatch, capacity, recomputed_count):
    monkeypatch.setattr(pooling, "MAX_STORED_STATE_BYTES", capacity)
    encoder, _ = create_encoder("deberta")
    expected, batch_sizes = encode_uncached(encoder), []
    encoder.create_trainable_copy().create_column(INPUTS)
    encoder.model.embeddings.register_forward_hook(lambda _, __, states: batch_sizes.append(len(states)))
    torch.testing.assert_close(encode(encoder), expected, atol=1e-5, rtol=1e-5)
    assert sum(batch_sizes) == recomputed_count


def test_differently_trained_copies_do_not_share_cached_features(create_encoder):
    encoder, _ = create_encoder("deberta")
    for learning_rate in (0.1, 0.3):
        tuned = encoder.create_trainable_copy()
        take_step(tuned, learning_rate)
        expected = encode(tuned)
        tuned.freeze()
        assert torch.allclose(encode(tuned), expected, atol=1e-4)


def test_t5_does_not_overflow_on_a_device_that_has_only_float16(encoders, cache, monkeypatch):
    for module in device, text:
        monkeypatch.setattr(module, "get_half_dtype", lambda: torch.float16)
    monkeypatch.setattr("stancelab.fusion.encoders.base.get_half_dtype", lambda: torch.float16)
    encoder = MeanPoolingEncoder(Settings(text_encoder=encoders("t5")), SharedResources(cache), (1,))
    encoder.model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6
    with device.autocast(True):
        assert encode(encoder).isfinite().all()
        assert encode(encoder.create_trainable_copy()).isfinite().all()
