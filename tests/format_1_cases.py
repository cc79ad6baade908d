"""The rows and commands that make_format_1.py gives to the first release. The rows are model-written."""

# It shows tools if it is handed any, so that handing them over changes the tokens.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for turn in messages %}[{{ turn.role }}]\n{{ turn.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
TUNINGS = ["full", "lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"]
TUNINGS += ["lora --tune-targets down o k up", "prefix --tune-bottleneck 4"]


def chat(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[i % len(roles)], text), strict=True)) for i, text in enumerate(texts)]


def sharegpt(*texts, roles=("human", "gpt")):
    return chat(*texts, roles=roles, keys=("from", "value"))


# In each list the first row holds the word "cat", which the tests change to see the run refused.
TOOLS = '[{"name": "look", "parameters": {}}]'
MESSAGES = [
    {"messages": chat("A cat?", "Yes.")},
    {"messages": chat(" Hi ", "Hello\n", "2+2?", "4", "And é?", "A letter")},
    {"messages": chat("Be brief.", "Why?", "So.", roles=("system", "user", "assistant"))},
    {"messages": chat("One", "Two", "The user ends")},
    {"messages": chat("Rain?", "Let me see", "wet", "Yes", roles=("user", "assistant", "tool", "assistant"))},
    {"messages": '[{"role": "user", "content": "In a string"}, {"role": "assistant", "content": "Fine"}]'},
]
PREAMBLES = [
    {"system": "Be kind.", "tools": TOOLS, "messages": chat("A cat?", "Yes.")},
    {"system": "Be brief.", "tools": "[]", "messages": chat("A dog?", "No.", "Sure?", "Yes")},
    {"tools": TOOLS, "messages": chat("A hen?", "Maybe")},
]
CALLING = ("human", "function_call", "observation", "gpt")
SHAREGPT = [
    {"conversations": sharegpt("A cat?", "Yes.", "Black?", "Grey.")},
    {"system": "Help.", "tools": TOOLS, "conversations": sharegpt("Rain?", "look()", "wet", "Yes", roles=CALLING)},
]
PROMPTS = [
    {"prompt": "A cat says", "completion": " meow"},
    {"prompt": "猫は ", "response": "ねこ\n"},
    {"Prompt": "Two ways", "Output": ["this", "that"], "note": "a column of the user's"},
    {"prompt": "Price", "completion": 1.5, "input": "unused"},
    {"prompt": "Go on", "completion": "and on", "unfinished": True},
]
INSTRUCTIONS = [
    {"instruction": "Name a cat.", "input": "", "output": "Tom"},
    {"instruction": "Add. ", "input": " 1 and 2 ", "output": "3"},
    {"instruction": "Who?", "context": "Ann ran.", "response": "Ann", "system": "Be brief."},
]
QUESTIONS = [
    {"question": "Is a cat wet?", "answer": "No"},
    {"question": "Who?", "context": "Bo.", "answer": ["Bo", "He"]},
]
COT = [
    {"question": "A cat has 4 legs. Two?", "answer": "4*2 = <<4*2=8>>8\n#### 8"},
    {"question": " 1+2? ", "answer_cot": "One and two.", "answer_value": 3},
    {"question": "2*3?", "answer_cot": "def solution():\n    return 6", "answer_value": "6"},
]
SOURCES = [{"source": "The cat sat.", "target": "It sat."}, {"source": ["One.", "Two."], "target": ["1, 2", "both"]}]
TEXTS = [{"text": "The cat sat on a mat."}, {"text": ["Two", "parts."]}, {"text": "Long. " * 20}]
REVIEWS = [
    {"review": "A fine cat", "about": {"tags": ["pet"]}, "label": 1},
    {"review": "Dull", "about": {"tags": ["film"]}, "label": False},
]
GROUPS = [
    {"weights": 2, "topic": "pets", "category": "qa", "task_name": "t1", "prompt": "A cat?", "completion": "Yes"},
    {"prompt": "Sum?", "completion": "So: 3", "response_split": "So:", "weights": "0.5", "category": "maths"},
]
UNFIT = [
    {"prompt": "A cat", "completion": "an answer that goes on past its budget"},
    {"prompt": "A prompt that goes on past its budget", "completion": "ok"},
    {"prompt": "No answer", "completion": " "},
    {"messages": chat("A long first turn", "A long reply", "And?", "Done")},
    {"prompt": "Fits", "completion": "ok"},
]
MANY = [{"prompt": "A cat", "completion": "Yes"}]
MANY += [{"prompt": f"{n % 25} squared", "completion": str((n % 25) ** 2)} for n in range(30)]
LISTS = [
    {"query": "cat", "pos": "A pet", "neg": ["A car", "A road that goes on and on and on and on and on"]},
    {"query": "sun", "pos": ["A star", "Hot"], "neg": "Ice"},
    {"query": "sun", "pos": ["A star", "Hot"], "neg": "Ice"},
]
JUDGED = [
    {"query": "cat", "document": "A pet", "label": 2, "query_id": 7, "document_id": "d1"},
    {"query": "cat", "document": "A car", "label": 0, "query_id": 7, "document_id": "d2"},
    {"query": "cat", "document": "A toy", "query_id": 7, "document_id": "d3"},
    {"query": "sun", "document": "A star", "label": True},
    {"query": "sun", "document": "Ice", "label": "0"},
]

_EXACT = {"dtype": "fp32", "dropout": 0, "best_metric": "loss"}  # Dropout's masks differ between versions of torch.


def layout(script, family, rows, **flags):
    """One step on all the rows, which are then scored as dev rows, since those are encoded by other rules."""
    models = {"model": f"models/{family}"}
    if script in ("kd", "promptkd"):
        models = {"teacher": "models/gpt2", "student": f"models/{family}"}
    data = {"train": "rows.jsonl", "dev": "rows.jsonl", "max_prompt_length": 300, "max_new_tokens": 64}
    return script, _EXACT | models | data | {"steps": 1, "batch_size": 32, "save_every": 0} | flags, rows


_TIGHT = {"max_prompt_length": 20, "max_new_tokens": 6}
_RANKING = {"relevant_token": "y", "max_prompt_length": 90}
LAYOUTS = {
    "messages": layout("sft", "gpt2", MESSAGES),
    "messages, chat template": layout("sft", "llama", MESSAGES),
    "system and tools": layout("sft", "gpt2", PREAMBLES + SHAREGPT),
    "system and tools, chat template": layout("sft", "llama", PREAMBLES),
    "sharegpt, chat template": layout("sft", "llama", SHAREGPT),
    "prompt and source": layout("sft", "gpt2", PROMPTS + SOURCES),
    "prompt and source, chat template": layout("sft", "llama", PROMPTS + SOURCES),
    "instruction and question": layout("sft", "gpt2", INSTRUCTIONS + QUESTIONS),
    "instruction and question, chat template": layout("sft", "llama", INSTRUCTIONS + QUESTIONS),
    "cot": layout("sft", "llama", COT),
    "text": layout("sft", "gpt2", TEXTS, max_prompt_length=40),
    "--template alpaca": layout("sft", "llama", INSTRUCTIONS + SOURCES, template="alpaca"),
    "--template chat": layout("sft", "gpt2", PROMPTS + INSTRUCTIONS + COT, template="chat"),
    "--template cot": layout("sft", "gpt2", QUESTIONS, template="cot"),
    "--template and --labels": layout("sft", "llama", REVIEWS, template=r"{review}\nGood?", labels=["no", "yes"]),
    "--columns and --target": layout("sft", "gpt2", REVIEWS, columns="prompt=review", target="{about[tags][0]}!"),
    "groups and weights": layout("seq2seq_ft", "t5", GROUPS),
    "cut and dropped": layout("sft", "gpt2", UNFIT, test="rows.jsonl", **_TIGHT),
    "limits": layout("sft", "gpt2", MANY, train_limit=0.2, eval_limit=3),
    "held-out dev rows": layout("sft", "gpt2", MANY, dev=None),
    "prompts with no answers": layout(
        "promptkd", "llama", [{"prompt": "A cat"}, *MESSAGES], prompt_init="Hi", max_new_tokens=4
    ),
    "encoder-decoder": layout("seq2seq_ft", "t5", SOURCES + INSTRUCTIONS + MESSAGES + COT),
    "encoder-decoder, cut and dropped": layout("seq2seq_ft", "t5", UNFIT, **_TIGHT),
    "ranking, pos and neg": layout("rank_ft", "t5", LISTS, **_RANKING),
    "ranking, document and label": layout("rank_ft", "t5", JUDGED, template="{query}: {document}?", **_RANKING),
}

DATA = {"chat": MESSAGES + SHAREGPT[:1], "sources": SOURCES + PROMPTS, "ranking": LISTS + JUDGED}


def job(script, data, **flags):
    """Four steps that cross an epoch's end. With no --out, resuming also depends on the folder's default name."""
    rows = {"train": data, "dev": data, "max_prompt_length": 16, "max_new_tokens": 6}
    steps = {"steps": 4, "batch_size": 3, "eval_every": 2, "save_every": 2, "lr": 0.01}
    return script, _EXACT | rows | steps | flags


_WORDS = {"teacher": "teacher", "student": "student"}
_CHAT = {"data": "data/chat.jsonl", "max_prompt_length": 128}
RUNS = {
    "sft-chat": job("sft", model="models/llama", tune="lora", **_CHAT),
    "sft-fsdp": job("sft", "rows.jsonl", model="student", parallel="fsdp"),
    "kd-lora": job("kd", "rows.jsonl", tune="lora", loss="jsd", on_policy=0.5, **_WORDS),
    "kd-seqkd": job("kd", teacher="models/gpt2", student="models/llama", seqkd=True, tune="ia3", **_CHAT),
    "promptkd": job("promptkd", "rows.jsonl", tune="lora", prompt_init="a b c", exposure_bias=True, **_WORDS),
    "seq2seq_ft": job(
        "seq2seq_ft", "data/sources.jsonl", model="models/t5", tune="prefix", beams=2, test="data/sources.jsonl"
    ),
    "rank_ft": job("rank_ft", "data/ranking.jsonl", model="models/t5", tune="prompt", **_RANKING),
}
