"""Small chat templates of our own, each with one habit of real ones, and tokenizers to carry them.

The rows in cases/ are model-written.
"""

import re
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import common
from _common.data.batch import marked_text
from _common.data.tokenizer import Tokens

CASES = Path(__file__).parent / "cases"
_FOLDERS = tempfile.TemporaryDirectory()


def template(turn, cue="<|assistant|>", before=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + cue + "{% endif %}"


def with_reply(reply, **parts):
    other = "{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}"
    return template("{% if m.role == 'assistant' %}<|assistant|>" + reply + other, **parts)


_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
_SAID = "{{ m.content.split('</think>')[-1].strip() }}"
_THOUGHT = (
    "{% set inline = m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '' %}"
    "{% if loop.last %}<think>\n{{ (m.reasoning_content or inline).strip() }}\n</think>\n\n{% endif %}"
)
_SWITCH = "<|assistant|>{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "plain": with_reply("{{ m.content }}<|end|>"),
    "start": with_reply("{{ m.content }}<|end|>", before="{{ bos_token }}"),
    "system": with_reply("{{ m.content }}<|end|>", before="<|system|>Be good.<|end|>"),
    "tools": with_reply("{{ m.content }}" + _CALLS + "<|end|>", before=_TOOLS),
    "dated": with_reply("{{ m.content }}<|end|>", before="{{ strftime_now('%d %b %Y') }}"),
    # Only the last reply keeps its thought, which is empty if need be.
    "thinks": with_reply(_THOUGHT + _SAID + "<|end|>", cue=_SWITCH),
    "opens": with_reply(_THOUGHT + _SAID + "<|end|>", cue="<|assistant|><think>\n"),
    # The generation prompt opens a thought, and a finished turn has none.
    "forgets": with_reply(_SAID + "<|end|>", cue="<|assistant|><think>\n"),
    # It reads a thought from its field alone.
    "field": with_reply("<think>{{ m.reasoning_content }}</think>{{ m.content }}<|end|>"),
    # A header follows the generation prompt. A thought, a call, the last reply and earlier ones each end their own way.
    "channels": with_reply(
        "{% if m.thinking %}<|aside|>{{ m.thinking }}<|end|><|assistant|>{% endif %}"
        "{% if m.tool_calls %}" + _CALLS + "<|wait|>"
        "{% else %}<|final|>{{ m.content }}{{ '<|done|>' if loop.last else '<|end|>' }}{% endif %}",
        before=_TOOLS,
    ),
    # Nothing closes a turn but the next one.
    "open-ended": template("<|{{ m.role }}|>{{ m.content }}" + _CALLS),
    "two closers": with_reply("{{ m.content }}<|said|><|end|>"),
    "no markers": template("{{ m.role }}: {{ m.content }} [over]\n", cue="assistant:"),
    # The system turn goes into the last turn, but only if that is the user's.
    "moves system": template(
        "{% if m.role == 'user' %}<|user|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}<|assistant|>{% elif m.role == 'assistant' %} {{ m.content }}<|end|>{% endif %}",
        cue="",
    ),
}
MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|tools|>", "<|end|>", "<|aside|>", "<|final|>"]
MARKERS += ["<|done|>", "<|wait|>", "<|said|>", "<think>", "</think>", "<call>", "</call>"]


def tokenizer(chat_template=None, markers=MARKERS, merges=(), start=False, end=False):
    """A token for each byte, each marker and each merge. Ċ is a new line and Ġ a space."""
    pieces = ["</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    layout = "<s> " * start + "$A" + " </s>" * end
    core.post_processor = processors.TemplateProcessing(single=layout, special_tokens=[("<s>", 1), ("</s>", 0)])
    core.add_special_tokens(list(markers))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", bos_token="<s>", chat_template=chat_template
    )


def word_start_tokenizer(chat_template=None):
    """As SentencePiece does, it marks the start of a text as it marks a space."""
    pieces = ["</s>", "<s>", "<unk>", "▁", "\n", *map(chr, range(33, 127)), "▁B", "ab"]
    core = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "B"), ("a", "b")], unk_token="<unk>")
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(MARKERS)
    names = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **names)


@cache
def _saved(words, ends):
    if words is None or isinstance(words, str):
        words = tokenizer(words and TEMPLATES[words])
    folder = tempfile.mkdtemp(dir=_FOLDERS.name)
    words.save_pretrained(folder)
    if ends:
        tf.GenerationConfig(eos_token_id=words.convert_tokens_to_ids(list(ends))).save_pretrained(folder)
    return folder


def tokens(words=None, ends=None, seq2seq=False, context=common.UNLIMITED, **flags):
    """`words` is a tokenizer or the name of a template. `ends` go into a generation config."""
    folder = _saved(words, tuple(ends or ()))
    model = Tokens(folder, folder, common.Args(**flags), seq2seq=seq2seq)
    model.context = context
    return model


def save_model(folder, words, seed=0):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    tf.set_seed(seed)
    config = tf.LlamaConfig(vocab_size=len(words), eos_token_id=0, initializer_range=0.2, **sizes)
    tf.LlamaForCausalLM(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def case(name):
    """The last row of a file in cases/, through the product's own reader."""
    return list(common.read_rows([str(CASES / f"{name}.jsonl")], common.DataArgs()))[-1][1]


def chat(*texts, **fields):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": turns, **fields}


def encode(model, row, training=True, notes=None):
    (example,) = common.Encoder(model, model.args)(row, training, Counter() if notes is None else notes)
    return example


def shown(model, row, training=True, notes=None):
    """The text of a row's examples, with what carries loss in brackets."""
    examples = common.Encoder(model, model.args)(row, training, Counter() if notes is None else notes)
    return " | ".join(marked_text(example, model.tokenizer) for example in examples).replace("\\n", "\n")


def unread(model, row):
    """The fields that the model doesn't get."""
    notes = Counter()
    common.Encoder(model, model.args)(row, False, notes)
    return [note.removeprefix("unread field ") for note in notes if note.startswith("unread field ")]


def with_loss(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)
