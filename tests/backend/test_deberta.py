import pytest
import torch
import transformers

from stancelab.backend import deberta


@pytest.mark.parametrize("length", [5, 20, 70])
def test_limiting_the_relative_positions_leaves_the_output_unchanged(encoders, length):
    original, optimized = (transformers.AutoModel.from_pretrained(encoders("deberta")) for _ in range(2))
    deberta.limit_relative_positions(optimized)
    ids = torch.arange(length)[None] % 50 + 5
    torch.testing.assert_close(optimized(ids).last_hidden_state, original(ids).last_hidden_state, atol=1e-6, rtol=0)
    assert optimized.encoder.layer[0].attention.self.pos_ebd_size == min(length, 32)


def test_the_switch_disables_it(encoders, monkeypatch):
    model = transformers.AutoModel.from_pretrained(encoders("deberta"))
    assert deberta.can_run_layers(model)
    monkeypatch.setenv("STANCELAB_OPTIMIZATIONS", "0")
    deberta.limit_relative_positions(model)
    assert not deberta.can_run_layers(model)
    assert not model.encoder.layer[0].attention.self._forward_pre_hooks
