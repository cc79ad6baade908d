"""What the tests share: tiny models, ways to run a script, and the independent side of each comparison."""

import json
import os
import random
import subprocess
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import common
from _common.hub import lineage

ROOT = Path(__file__).parent.parent
GOLDEN = json.loads((ROOT / "tests/golden.json").read_text())
WORDS = list("abcdefghijklm")
VOCABULARY = ["</s>", "<s>", "<unk>", *WORDS]
END = 0
DECODERS = ["gpt2", "llama", "qwen2", "opt", "gpt_neox", "bloom", "gemma2"]


def word_tokenizer(vocabulary=VOCABULARY, start=False, end=False, eos="</s>", chat_template=None):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    layout = "<s> " * start + "$A" + " </s>" * end
    core.post_processor = processors.TemplateProcessing(single=layout, special_tokens=[("<s>", 1), ("</s>", 0)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, bos_token="<s>", unk_token="<unk>", chat_template=chat_template
    )


def byte_tokenizer(chat_template=None, start=False, merges=()):
    """Spells any text, a byte at a time but for its `merges`, such as "a b". These may span words."""
    from tokenizers import decoders

    alphabet = ["</s>", "<s>", "<eot>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    alphabet += [merge.replace(" ", "") for merge in merges]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, [tuple(m.split()) for m in merges]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not merges)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> " * start + "$A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(["<eot>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", bos_token="<s>", chat_template=chat_template
    )


def save_tiny(folder, family, seed, tokenizer=None, spell=None, **options):
    """Weights are large enough for position, context and every fault in them to show in the logits."""
    seq2seq = family in ("t5", "flan", "mt5", "bart")
    words = word_tokenizer(**{"end": seq2seq} | (tokenizer or {})) if spell is None else byte_tokenizer(**spell)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 600}
    gated = sizes | {"intermediate_size": 48, "num_key_value_heads": 2}
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1}
    bart = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 48))}
    bart |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "d_model": 32, "decoder_start_token_id": 1}
    kind, settings = {
        "gpt2": ("gpt2", sizes),
        "llama": ("llama", gated),
        "qwen2": ("qwen2", gated),
        "mistral": ("mistral", gated | {"sliding_window": 4}),
        "opt": ("opt", sizes | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
        "gpt_neox": ("gpt_neox", sizes | {"intermediate_size": 48}),
        "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
        "gemma2": (
            "gemma2",
            gated | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.5},
        ),
        "qwen3": ("qwen3", gated | {"head_dim": 16}),
        "gemma3": (
            "gemma3_text",
            gated | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        "mixtral": ("mixtral", gated | {"num_local_experts": 4}),
        "cohere": ("cohere", gated),
        "granite": ("granite", gated | {"logits_scaling": 4.0}),
        "phi": ("phi", gated),
        "phimoe": ("phimoe", gated),
        "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2}),
        "bert": ("bert", sizes | {"intermediate_size": 48}),
        "t5": ("t5", t5),
        "flan": ("t5", t5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        "mt5": ("mt5", t5),
        "bart": ("bart", bart | {"scale_embedding": True, "forced_eos_token_id": None}),
    }[family]
    ids = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": END, "pad_token_id": 2}
    config = tf.AutoConfig.for_model(kind, **settings | ids | options)
    torch.manual_seed(seed)
    model = (tf.AutoModelForSeq2SeqLM if seq2seq else tf.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.2)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
        if family == "bart":
            model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if family == "qwen2":  # AutoTokenizer would swap in Qwen's own class.
        tf.GPT2Config().save_pretrained(Path(folder, "tokenizer"))
        words.save_pretrained(Path(folder, "tokenizer"))


def tokenizer_flag(folder):
    return {"tokenizer": f"{folder}/tokenizer"} if Path(folder, "tokenizer").exists() else {}


def random_rows(count, seed=0):
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [{"prompt": f"{text(5)} {WORDS[i % 13]} {WORDS[i // 13 % 13]}", "completion": text(5)} for i in range(count)]


def ranking_rows(count, seed=0):
    rng = random.Random(seed)
    documents = [" ".join(rng.choices(WORDS, k=rng.randint(1, 6))) for _ in range(3 * count)]
    return [
        {"query": f"{WORDS[i % 13]} {WORDS[i // 13]}", "pos": documents[3 * i], "neg": documents[3 * i + 1 : 3 * i + 3]}
        for i in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def argv(**flags):
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


SMALL = {"max_prompt_length": 16, "max_new_tokens": 8, "batch_size": 4, "dtype": "fp32"}


def run(script, out, **flags):
    """Run a script in this process, through its command line."""
    script.main(common.parse_flags(script.Args, argv(**SMALL | {"out": out} | flags)))
    return Path(out)


ON_CPU = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def execute(words, **options):
    return subprocess.run(words, **{"capture_output": True, "text": True, "timeout": 900, "env": ON_CPU} | options)


def metrics(out, name=None, split="train"):
    records = [record for record in read_lines(Path(out, "metrics.jsonl")) if record["split"] == split]
    return records if name is None else [record[name] for record in records]


def results(out):
    return json.loads(Path(out, "results.json").read_text())


def weights(out, folder="final"):
    files = sorted(Path(out, folder).rglob("*.safetensors"))
    assert files
    return {f"{path.name}/{key}": value for path in files for key, value in load_file(path).items()}


def load(folder, trained=True, **flags):
    args = common.Args(**SMALL | tokenizer_flag(folder) | flags)
    config = Path(folder, "config.json")
    config = config if config.exists() else Path(lineage(str(folder))[-1], "config.json")
    seq2seq = json.loads(config.read_text()).get("is_encoder_decoder", False)
    model = common.Model(str(folder), args, trained=trained, seq2seq=seq2seq)
    model.load()
    return model


def disturbed(folder, **flags):
    """As if trained."""
    model = load(folder, **flags)
    torch.manual_seed(1)
    for weight in model.weights.values():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def reference(folder, dtype=torch.float64):
    """The model in plain transformers."""
    kind = getattr(tf, tf.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def dense_logits(model, examples, prefix=None):
    """Logits at the answer positions, from one unpadded row at a time."""
    found = []
    for example in examples:
        if model.config.is_encoder_decoder:
            inputs = {"decoder_input_ids": torch.tensor([[1, *example.answer]])}
            logits = model(input_ids=torch.tensor([example.prompt]), **inputs).logits
        elif prefix is None:
            logits = model(input_ids=torch.tensor([example.prompt + example.answer])).logits
        else:
            embedded = model.get_input_embeddings()(torch.tensor(example.prompt + example.answer))
            logits = model(inputs_embeds=torch.cat([prefix, embedded])[None]).logits
        found.append(logits[0, -len(example.answer) - 1 : -1])
    return torch.cat(found)


def our_logits(model, examples, **options):
    return model.head(model(common.Batch(examples), **options).hidden).cpu()


def examples_of(rows, seq2seq=False):
    def ids(text):
        return [VOCABULARY.index(word) for word in text.split()]

    return [
        common.Example(ids(row["prompt"]) + [END] * seq2seq, [*ids(row["completion"]), END], place=place)
        for place, row in enumerate(rows)
    ]


def labels_of(examples):
    return torch.tensor([token for example in examples for token in example.answer])


def dense_kl(p_logits, q_logits):
    p, q = p_logits.softmax(-1), q_logits.softmax(-1)
    return (p * (p / q).log()).sum(-1)


def with_one_stop(logits, stop_ids):
    """The logits of a vocabulary in which those tokens are a single one, the first."""
    others = [token for token in range(logits.shape[-1]) if token not in stop_ids]
    return torch.cat([logits[:, stop_ids].logsumexp(-1, keepdim=True), logits[:, others]], 1)


def dense_adamw(parameters, lr):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=lr)


def assert_same_weights(ours, expected, start):
    """Compared by how far they moved. Adam blows up the rounding in a gradient that should be 0, so not one by one."""
    triples = [
        (ours[k].double(), expected[k], start[k])
        for k in expected
        if not k.endswith(("c_attn.bias", "k_proj.bias", "query_key_value.bias"))
    ]
    error = sum((a - b).square().sum() for a, b, _ in triples).sqrt()
    moved = sum((b - c).square().sum() for _, b, c in triples).sqrt()
    assert error < 2e-3 * moved


def golden_inputs():
    """golden.json's logits as leaves, [8, 24], its labels, and which positions are answer and which prompt."""
    given = GOLDEN["inputs"]
    names = ("student_logits", "teacher_logits", "base_teacher_logits")
    logits = {name: torch.tensor(given[name]).flatten(0, 1).requires_grad_() for name in names}
    labels, real = torch.tensor(given["labels"]).flatten(), torch.tensor(given["attention_mask"]).flatten().bool()
    return logits, labels, labels >= 0, real & (labels < 0)


def assert_golden(name, value, leaves):
    expected = GOLDEN["losses"][name]
    (gradient,) = torch.autograd.grad(value, leaves[expected["grad_wrt"]])
    torch.testing.assert_close(value.item(), expected.get("value_as_kl", expected["value"]), rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient, torch.tensor(expected["grad"]).view_as(gradient), rtol=1e-4, atol=1e-7)


def golden_batch():
    """A batch with golden.json's rows: two and three answer tokens."""
    weights = GOLDEN["inputs"]["sample_weights"]
    rows = zip(GOLDEN["inputs"]["labels"], weights, strict=True)
    return common.Batch([common.Example([1], [y for y in ys if y >= 0], row={"weights": w}) for ys, w in rows])
