"""--check's estimate of a GPU's memory."""

import json
import random
import re
import sys

import pytest
import torch
import transformers as tf
from helpers import ROOT, VOCABULARY, WORDS, argv, execute, run, word_tokenizer, write_rows

import kd
import sft
from _common.model.memory import decoding_bytes_per_row, rows_per_wave


def config_only(folder, width, depth, inner):
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": inner}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    tf.LlamaConfig(vocab_size=128256, eos_token_id=0, **sizes, **heads).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def check(script, tmp_path, capsys, **flags):
    """Each way's row of the table, and all that was printed."""
    with pytest.raises(SystemExit) as ended:
        run(script, tmp_path / "run", check=True, **{"dtype": "auto"} | flags)
    printed = capsys.readouterr().out
    assert ended.value.code == ("won't fit" in printed)
    table = re.findall(r"^  (ddp|fsdp) +(.*)$", printed, re.MULTILINE)
    return {way: list(map(float, cells.split())) for way, cells in table}, printed


def test_a_70b_teacher_is_counted_in_16_bits_with_no_gpu_and_no_weights(tmp_path, rows, capsys):
    teacher = config_only(tmp_path / "teacher", 8192, 80, 28672)  # Llama 3's shape, of 70.55 billion weights
    student = config_only(tmp_path / "student", 1024, 2, 1024)
    table, printed = check(kd, tmp_path, capsys, teacher=teacher, student=student, train=rows, gpus=8)
    teacher_gib = 2 * 70.55e9 / 2**30
    assert teacher_gib < table["ddp"][0] < teacher_gib + 2
    assert teacher_gib / 8 < table["fsdp"][0] < teacher_gib / 4
    assert "With --parallel fsdp it takes" in printed


def test_a_teacher_that_generates_is_counted_whole_under_fsdp(tmp_path, rows, capsys):
    teacher = config_only(tmp_path / "teacher", 8192, 80, 28672)
    student = config_only(tmp_path / "student", 1024, 2, 1024)
    table, printed = check(kd, tmp_path, capsys, teacher=teacher, student=student, train=rows, gpus=8, seqkd=True)
    assert table["fsdp"][-1] > 2 * 70.55e9 / 2**30
    assert "It won't fit. A model that generates must fit whole" in printed


def test_the_advised_flags_make_it_fit(tmp_path, capsys):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a " * 100, "completion": "b " * 400}] * 4)
    flags = {"model": config_only(tmp_path / "model", 2048, 16, 8192), "train": rows, "gpu_memory": 36}
    flags |= {"max_prompt_length": 128, "max_new_tokens": 512, "batch_size": 64, "micro_batch_size": 32}
    before, printed = check(sft, tmp_path, capsys, **flags)
    tokens = re.search(r"With --micro-batch-tokens (\d+) it takes", printed)[1]
    after, printed = check(sft, tmp_path, capsys, **flags, micro_batch_tokens=tokens)
    assert "should fit as it is" in printed
    assert after["ddp"][-1] < 36 < before["ddp"][-1]


def random_model(folder, family, width, depth, vocabulary):
    """Its end token is one among thousands, so that sampled answers reach their budget."""
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    config = tf.AutoConfig.for_model(family, vocab_size=vocabulary, bos_token_id=1, eos_token_id=0, **sizes)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    word_tokenizer([*VOCABULARY, *map(str, range(vocabulary - len(VOCABULARY)))]).save_pretrained(folder)
    return str(folder)


SET_UPS = {  # the script, its models, and its flags
    "activations": ("sft", {"model": ("llama", 64, 8, 100)}, {}),
    "lora": ("sft", {"model": ("qwen3", 64, 8, 100)}, {"tune": "lora"}),
    "weights": ("sft", {"model": ("gpt2", 256, 4, 2000)}, {"batch_size": 2, "micro_batch_size": 1}),
    "recomputed": ("sft", {"model": ("llama", 64, 8, 100)}, {"activation_checkpointing": True}),
    "logits": ("kd", {"teacher": ("gpt2", 32, 2, 8000), "student": ("gpt2", 32, 1, 8000)}, {}),
    "teacher": ("promptkd", {"teacher": ("llama", 64, 24, 1000), "student": ("gpt2", 32, 2, 1000)}, {}),
    "cache": (
        "kd",
        {"teacher": ("llama", 32, 1, 1000), "student": ("gpt2", 32, 4, 1000)},
        {"on_policy": 1, "batch_size": 48, "micro_batch_tokens": 100, "max_new_tokens": 4},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SET_UPS)
def test_it_is_within_a_fifth_of_what_the_simulated_device_holds(tmp_path, name):
    script, shapes, flags = SET_UPS[name]
    flags = {"batch_size": 12, "max_prompt_length": 64, "max_new_tokens": 24, "steps": 2, "eval_every": 0} | flags
    flags |= {role: random_model(tmp_path / role, *shape) for role, shape in shapes.items()}
    rng = random.Random(0)

    def text(least, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    rows = [{"prompt": text(56, 64), "completion": text(18, 22)} for _ in range(2 * flags["batch_size"])]
    flags |= {"train": write_rows(tmp_path / "rows.jsonl", rows), "out": tmp_path / "run"}
    done = execute(
        [sys.executable, ROOT / "tests/simulated_cuda", ROOT / "tests/peak_memory.py", script, *argv(**flags)]
    )
    assert done.returncode == 0, done.stderr
    peaks = json.loads(done.stdout.splitlines()[-1])
    print(name, peaks)
    assert peaks["estimated"] == pytest.approx(peaks["measured"], rel=0.2)


def test_the_default_pass_leaves_room_for_the_weights(tmp_path, capsys):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a " * 100, "completion": "b " * 400}] * 64)
    flags = {"model": config_only(tmp_path / "model", 2048, 16, 8192), "train": rows, "gpu_memory": 32}
    _, printed = check(sft, tmp_path, capsys, **flags, max_prompt_length=128, max_new_tokens=512, batch_size=64)
    assert "should fit as it is" in printed


@pytest.mark.parametrize(("free_gib", "rows"), [(36, 64), (33, 32), (12, 22), (0, 1)])
def test_a_wave_has_as_many_rows_as_fit(free_gib, rows):
    """Qwen3-1.7B keeps 2 × 28 × 1,024 numbers a token, so 64 rows of 4,352 tokens take 29.75 GiB in bf16."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 28, "num_key_value_heads": 8, "intermediate_size": 6144}
    assert rows_per_wave(tf.Qwen3Config(**sizes), torch.bfloat16, 4352, 64, free_gib * 2**30) == rows


def test_only_layers_that_attend_have_a_kv_cache():
    config = tf.Qwen3_5TextConfig()  # One layer in four attends, with 4 heads of 256.
    short, long = (decoding_bytes_per_row(config, torch.bfloat16, positions) for positions in (0, 1000))
    assert long - short == 1000 * 8 * 2 * 4 * 256 * 2
    assert short > 24 * 32 * 128 * 128 * 4  # the other layers' states
