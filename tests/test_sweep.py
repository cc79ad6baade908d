"""The sweep of architectures passes what is right, and notices what is not."""

import pytest
from bench import sweep

from _common.tuning.lora import LoRA


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("m2m_100", ["Right, without packed rows"]),  # In bf16 it can't decode with bf16 weights.
        ("recurrent_gemma", ["Right, without packed rows or a KV cache or a chunked head"]),  # Its layers keep state.
        ("xlnet", ["Refused"]),
    ],
)
def test_some_unusual_architectures(tmp_path, model_type, expected):
    assert sweep.verdicts(sweep.sweep(model_type, tmp_path)) == expected


def test_a_wrong_export_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(LoRA, "merge", lambda *_: None)
    assert sweep.verdicts(sweep.sweep("llama", tmp_path)) == ["Right and fast", "Wrong with `--tune lora`"]
