"""On-policy distillation from several teachers, in memory or served by vLLM, with a verifiable reward.

The student q answers each prompt G times, and the teacher p that the prompt's row names reads the answers.

    loss = KL(q || p) - w A log q(y), as a mean over a step's sampled tokens y

A is the answer's reward less the mean of its group, the G answers to one prompt. A server gives only log p(y), so
its KL is estimated from the sampled token.

    torchrun --nproc_per_node 8 opd.py --student STUDENT --train rows.jsonl \\
        --teacher maths=FOLDER code=http://localhost:8000 --teacher-column domain --reward-weight 1

It follows no one paper. Results: docs/results.md#two-teachers-and-a-reward.

Shapes: B rows, N answer positions, V vocabulary. t and s are the teacher's and the student's logits, [N, V].
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import json
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import MISSING, dataclass, replace
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote, urlsplit

import torch
import torch.nn.functional as F
from torch import Tensor, nn

try:  # the common.py beside this file, or else the installed one, so that a fork is one file
    from common import plainkd_common as common
except ImportError as error:
    if error.name != "common":
        raise
    from plainkd import common  # type: ignore[no-redef]


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    # The teachers
    teacher: tuple[str, ...] = common.flag(  # type: ignore[assignment]
        MISSING, "Hub name, folder, or address of a vLLM server. Write several as NAME=TEACHER NAME=TEACHER"
    )
    teacher_column: str = common.flag("", "the field in which each row has its teacher's NAME")
    served_tokenizer: tuple[str, ...] = common.flag((), "[NAME=]Hub name or folder (default: what the server loaded)")
    server_timeout: float = common.flag(300.0, "seconds to wait for a server's reply", low=0.01, high=3600, free=True)
    # The reward
    reward_weight: float = common.flag(0.0, "w, the weight of the reward")
    group_size: int = common.flag(None, "G, a prompt's share of --batch-size (default: 1, or 4 with a reward)", low=1)
    batch_size: int = common.flag(None, "answers in a step (default: 16, or 128 with a served teacher)", low=1)
    full_lr = 1e-5  # the default of --lr

    def __post_init__(self) -> None:
        if self.batch_size is None:  # A served teacher's gradient is so noisy that a small batch can ruin the student.
            self.batch_size = 128 if any("://" in teacher for teacher in self.teacher) else 16
        super().__post_init__()
        if self.group_size is None:
            self.group_size = 4 if self.reward_weight else 1
        if self.reward_weight and self.group_size == 1:
            raise common.Mistake("a reward compares the answers to one prompt, so --group-size must be 2 or more")
        if self.batch_size % self.group_size:
            raise common.Mistake(f"--batch-size counts answers; give a multiple of --group-size {self.group_size}")
        names = by_name(self.teacher).keys()
        if len(names) < len(self.teacher) or any(bool(name) != bool(self.teacher_column) for name in names):
            raise common.Mistake("give one --teacher, or each as NAME=TEACHER with its own NAME and a --teacher-column")
        if self.dropout or self.tune_dropout or self.best_metric == "divergence":
            raise common.Mistake("this script has no dropout, and no divergence on dev; drop that flag")


def by_name(entries: Sequence[str]) -> dict[str, str]:
    """NAME=SOURCE entries as a dictionary. A source that stands alone has the name ""."""
    pairs = [entry if "=" in entry and not os.path.exists(entry) else f"={entry}" for entry in entries]
    return dict(pair.split("=", 1) for pair in pairs)


def teacher_of(example: common.Example, args: Args) -> str:
    return common.as_text(example.columns.get(args.teacher_column.strip().lower())) if args.teacher_column else ""


# --- The objective ---


def reward(example: common.Example, student: common.Model, args: Args) -> float | None:
    """R of the sampled `example.answer`: 1 if evaluation would count it as right. None if its row has no gold value."""
    if not common.checks_value(example, args) and args.answer != "text":
        return None
    if not example.references or ("is_program" in example.row and args.answer != "python"):
        return None
    scores = common.judge(common.predict(example, example.answer, student, args.seed), example, args).scores
    return scores.get("accuracy", 0) / 100


def advantages(group: Sequence[float | None]) -> list[float]:
    """A of each answer to one prompt. It isn't divided by the group's deviation."""
    known = [value for value in group if value is not None]
    return [0.0 if value is None else value - fmean(known) for value in group]


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q) at each position, from finite logits: [N, V], [N, V] -> [N]."""
    log_p = p_logits.float().log_softmax(-1)
    log_q = q_logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def log_prob(logits: Tensor, labels: Tensor, stop_ids: Tensor) -> Tensor:
    """Of the token at each position, where all stop tokens count as one: [N, V], [N] -> [N]."""
    token = logits.gather(1, labels[:, None])[:, 0]
    any_stop = logits[:, stop_ids].logsumexp(-1)
    return torch.where(torch.isin(labels, stop_ids), any_stop, token) - logits.logsumexp(-1)


def objective(s: Tensor, t: Tensor, labels: Tensor, advantage: Tensor, *, stop_ids: Tensor) -> dict[str, Tensor]:
    """`advantage` is w A. From a server, t is not logits but log p(y), [N]."""
    log_q = log_prob(s, labels, stop_ids)
    score = (log_q - log_q.detach()).exp()  # It is 1, with the gradient of log q(y), so a term keeps a readable value.
    if t.ndim == 1:  # Over y drawn from q, the mean value and the mean gradient are those of KL(q || p).
        divergence = (log_q.detach() - t) * score
    else:
        divergence = kl(s, t)
    return {"loss": divergence - advantage * score, "kl": divergence}


# --- A step ---


def train_step(
    student: common.Model,
    teachers: Mapping[str, "common.Model | Server"],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    prompts: Sequence[common.Example],
    step: int,
    args: Args,
    run: common.Run,
) -> common.Scores:
    """One update. `prompts` are those of the whole step, with the G copies of each side by side."""
    own = prompts[common.rank() :: common.world_size()]
    # The loss needs samples of q itself.
    plain_sampling = args.changed(temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)
    answers = sample(student, own, (args.seed, step), plain_sampling)
    examples = list(map(common.Example.with_answer, own, answers))
    counts = common.count_answers(answers, student)
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = counts["tokens"] / common.world_size()

    judged = [(example.place, reward(example, student, args)) for example in examples]
    rewards = [value for _, value in sorted(chain(*common.gather(judged)))]  # A group may lie on several ranks.
    groups = [rewards[first : first + args.group_size] for first in range(0, len(rewards), args.group_size)]
    weighted = [args.reward_weight * advantage for group in groups for advantage in advantages(group)]

    batches = []  # Every rank gets as many for each teacher, if need be empty, as FSDP requires.
    for name, teacher in teachers.items():
        taught = [example for example in examples if teacher_of(example, args) == name]
        batches += [(name, batch) for batch in student.micro_batches(taught)]
        if isinstance(teacher, Server):
            teacher.read(taught)
    losses = partial(objective, stop_ids=common.to_device(student.stop_ids))
    sums = {name: common.Sums() for name in ("", *teachers)}  # "" is the whole step
    for name, batch in student.accumulate(batches):
        with torch.no_grad():
            t = teachers[name](batch)
        s = student(batch)
        values = common.chunked(losses, s, t, batch.labels, batch.at_positions(lambda example: weighted[example.place]))
        values["loss"] = values["loss"] + s.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(values["loss"] / tokens_per_rank).backward()  # Here DDP or FSDP averages over the ranks.
        for part in {"", name}:
            sums[part].add(**values, tokens=batch.answer_tokens)
    lr = learning_rate(args.lr, step, run.total_steps, args)
    metrics = counts | {"lr": lr, "grad_norm": update(optimizer, scaler, lr, args)}

    run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
    names = [teacher_of(prompt, args) for prompt in prompts[:: args.group_size]]
    for part in sums:
        its_groups = [group for group, name in zip(groups, names, strict=True) if part in ("", name)]
        metrics |= labelled(common.token_means(sums[part]) | reward_metrics(its_groups), part)
    return metrics


def step_prompts(train: common.Split, step: int, args: Args) -> list[common.Example]:
    """Those of all ranks, G times each. Every copy has a place of its own, and so draws other random numbers."""
    share = common.step_indices(len(train), step, args.changed(batch_size=args.batch_size // args.group_size))
    rows = [train[index] for _, index in sorted(chain(*common.gather(share)))]
    return [replace(rows[place // args.group_size], place=place) for place in range(len(rows) * args.group_size)]


def reward_metrics(groups: Sequence[Sequence[float | None]]) -> common.Scores:
    """The mean reward, and the share of groups in which it differs. Only those give it a gradient."""
    known = [value for group in groups for value in group if value is not None]
    if not known:
        return {}
    return {"reward": fmean(known), "mixed_groups": fmean(len(set(group) - {None}) > 1 for group in groups)}


def labelled(scores: common.Scores, teacher: str) -> common.Scores:
    """The metrics of a named teacher's rows, as `kl/teacher/maths`."""
    return {f"{name}/teacher/{teacher}": value for name, value in scores.items()} if teacher else scores


# --- A served teacher ---

RETRY_SECONDS = (1, 4, 10)  # the waits before each further try
ROWS_IN_A_REQUEST = 256


class ServerError(common.Mistake):
    """A server is gone, or its reply can't be used."""


class Server:
    """A teacher behind `vllm serve`. Every rank calls it as it would a model, and rank 0 sends the requests."""

    in_own_template: common.TeacherPrompts

    def __init__(self, address: str, timeout: float, variable: str) -> None:
        """`variable` is the one in the environment that has its key."""
        self.address, self.timeout, self.variable = address.rstrip("/").removesuffix("/v1"), timeout, variable
        self.key = os.environ.get(variable, "").strip()
        if "@" in address or not (self.key.isascii() and self.key.isprintable()):
            raise common.Mistake(f"a server's key goes in {variable}, as one line of ASCII, and not in its address")
        if self.key and not re.match(r"https://|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", address):
            raise common.Mistake(f"{address} would get {variable} in clear text. Use https or a tunnel, or unset it")

        def read(reply: Any) -> tuple[str, str, int]:
            if len({model["root"] for model in reply["data"]}) != 1:
                raise ValueError("it must serve one model, with no LoRA adapters beside it")
            model = reply["data"][0]
            return model["id"], model["root"], int(model["max_model_len"])

        self.alias, self.name, self.context = common.on_rank_zero(lambda: self.request("/v1/models", None, read))

    def request(self, path: str, body: common.Row | None, read: Callable[[Any], common.T]) -> common.T:
        """What `read` makes of the reply. http.client follows no redirect and no proxy, so rows go nowhere else."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        content = json.dumps(body | {"model": self.alias}) if body else None
        for seconds in (*RETRY_SECONDS, None):
            try:
                url = urlsplit(self.address + path)
                connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
                with common.interruptible(), closing(connect(url.netloc, timeout=self.timeout)) as connection:
                    connection.request("POST" if content else "GET", url.path, content, headers)
                    reply = connection.getresponse()
                    text = reply.read().decode(errors="replace")
                if reply.status == 200:
                    return read(json.loads(text))
                problem = f"HTTP {reply.status} " + (f"(see {self.variable})" if reply.status == 401 else text)
                may_pass = reply.status >= 500 or reply.status in (408, 429)
            except (OSError, HTTPException) as error:
                problem = f"{error!r} (see --server-timeout)" if isinstance(error, TimeoutError) else repr(error)
                may_pass = True
            except (ValueError, LookupError, TypeError) as error:
                problem = f"the reply is not what a vLLM server should give: {error!r}"
                may_pass = False
            problem = problem.replace(self.key, "[key]") if self.key else problem
            problem = f"the teacher at {self.address} failed on {path}: {problem[:400]}"
            if seconds is None or not may_pass:
                break
            common.warn(f"{problem}. Trying again in {seconds} seconds.")
            with common.interruptible():
                time.sleep(seconds)
        raise ServerError(problem)

    def pair(self, student: common.Model, source: str | None, args: Args) -> None:
        """As `common.pair_models`, from the teacher's tokenizer alone, so that its weights may be in any format."""
        if not source:  # The user's trust doesn't extend to a repository that only the server has named.
            source, args = self.name, args.changed(trust_remote_code=False)
        try:
            self.tokens = common.Tokens(source, source, args, trained=False)
        except common.Mistake:
            raise common.Mistake(f"can't load the tokenizer of {source} here; give --served-tokenizer") from None
        tokenizer = self.tokens.tokenizer
        text = tokenizer.decode(range(0, len(tokenizer), 1 + len(tokenizer) // 200))
        body = {"prompt": text, "add_special_tokens": False}
        ids = common.on_rank_zero(lambda: self.request("/tokenize", body, itemgetter("tokens")))
        if ids != tokenizer.encode(text, add_special_tokens=False):
            raise common.Mistake(f"{self.address} has another tokenizer than {source}; give --served-tokenizer")
        if difference := common.tokenizer_difference(self.tokens, student):
            raise common.Mistake(f"{self.name} and --student must share a tokenizer, but {difference}")
        student.width = len(student.tokenizer)  # The teacher may lack the ids that pad the student's vocabulary.
        student.adopt(self.tokens.template_for(student), self.tokens.stop_ids)
        self.student = student

    def read(self, examples: Sequence[common.Example]) -> None:
        """Have it read all ranks' answers of a step, in one round of requests."""
        own = [(example.place, self.in_own_template(example).prompt, example.answer) for example in examples]
        rows = list(chain(*common.gather(own)))
        found = common.on_rank_zero(lambda: self.with_one_stop([(prompt, answer) for _, prompt, answer in rows]))
        self.found = {place: log_p for (place, _, _), log_p in zip(rows, found, strict=True)}

    def __call__(self, batch: common.Batch) -> Tensor:
        """log p(y) at the batch's positions, [N], once it has `read` them."""
        return batch.along_answers(lambda example: self.found[example.place])

    def with_one_stop(self, rows: Sequence[tuple[list[int], list[int]]]) -> list[list[float]]:
        """Each answer's log p. Both models' stop tokens count as one, so a finished answer is sent with each."""
        stops = sorted({*self.student.stop_ids, *self.tokens.stop_ids})
        endings = [stops if answer[-1] in stops else answer[-1:] for _, answer in rows]
        asked = [
            (prompt, [*answer[:-1], end]) for (prompt, answer), ends in zip(rows, endings, strict=True) for end in ends
        ]
        firsts = range(0, len(asked), ROWS_IN_A_REQUEST)
        replies = chain(*(self.log_probs(asked[first : first + ROWS_IN_A_REQUEST]) for first in firsts))
        found = []
        for ends in endings:
            versions = torch.tensor([next(replies) for _ in ends])
            found.append([*versions[0, :-1].tolist(), versions[:, -1].logsumexp(0).item()])
        return found

    def log_probs(self, rows: Sequence[tuple[list[int], list[int]]]) -> list[list[float]]:
        """Of each answer's tokens. A row is a prompt and an answer, and all go in one request."""

        def read(reply: Any) -> list[list[float]]:
            found = []
            for (prompt, answer), choice in zip(rows, sorted(reply["choices"], key=itemgetter("index")), strict=True):
                entries = choice["prompt_logprobs"][len(prompt) :]  # Entry i is about token i.
                found.append([entry[str(token)]["logprob"] for token, entry in zip(answer, entries, strict=True)])
            if not all(-9999 < value <= 1e-3 for value in chain(*found)):  # vLLM sends that for minus infinity.
                raise ValueError("these are not log-probabilities; serve with the default --logprobs-mode")
            return found

        ids = [prompt + answer for prompt, answer in rows]
        body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}  # 0 would skip vLLM's checks.
        return self.request("/v1/completions", body, read)

    @torch.no_grad()
    def check_can_stop(self) -> None:
        """As `common.check_can_stop`, which needs logits, but at the end of one plainly finished answer."""
        (example,) = common.easy_question(self.student)
        batch = common.Batch([example])
        self.read([example])
        theirs = self(batch)[-1].exp()
        q = self.student.head(self.student(batch).hidden[-1:])[0].softmax(-1)
        if theirs > 0.1 and q[self.student.stop_ids].sum() < theirs / 5 and q[example.answer[-1]] < 1e-4:
            raise common.Mistake("the student can't learn to stop with this loss. Warm it up with sft.py or kd.py")

    def check_weights(self, example: common.Example, known: common.Row) -> None:
        """A name doesn't say which weights are served. The log p of a prompt's tokens, which are `known` later, do."""
        ids = self.in_own_template(example.with_answer([])).prompt[-64:] + self.student.stop_ids[:1]
        (found,) = common.on_rank_zero(lambda: self.log_probs([(ids[:1], ids[1:])]))
        before = known.setdefault("log_p", found)
        if fmean(abs(then - now) for then, now in zip(before, found, strict=True)) > 0.05:  # beyond bf16's rounding
            raise common.Mistake(f"{self.address} serves other weights than the run began with. Serve those again")


# --- The run ---


def main(args: Args) -> None:
    sources = by_name(args.teacher)
    addresses = {name: source for name, source in sources.items() if "://" in source}
    if addresses and args.out and Path(args.out, "results.json").exists():  # Its servers may be gone.
        return common.say(
            f"{args.out} is finished: its metrics are in results.json. For a new run, choose another --out."
        )
    keys = {name: f"VLLM_API_KEY_{name.upper()}" if len(addresses) > 1 else "VLLM_API_KEY" for name in addresses}
    servers = {name: Server(address, args.server_timeout, keys[name]) for name, address in addresses.items()}
    # The run records which model is served and not where, so that it resumes at another address.
    recorded = sources | {name: f"served:{quote(server.name)}" for name, server in servers.items()}
    args = args.changed(teacher=tuple(f"{name}={source}".removeprefix("=") for name, source in recorded.items()))

    with common.Run("opd", args) as run:
        student = common.Model(args.student, args)
        models = {name: common.Model(sources[name], args, trained=False) for name in sources if name not in servers}
        pair_teachers(student, list(models.values()), servers, args)
        data = common.load_data(args, common.Encoder(student, args, needs_answer=False, needs_prompt=True), run.scratch)
        if data.train:
            data.train.digest += common.on_rank_zero(partial(check_rows, data.train, student, servers, args))
        rows = len(data.train) * args.group_size
        common.estimate_memory(data, student, *models.values(), samples=True)
        run.begin(data, student, *models.values(), rows=rows)

        for model in (*models.values(), student):
            model.load()
        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)
            for model in models.values():
                common.check_can_stop(student, model, data.train)
            for server in servers.values():
                server.check_can_stop()
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        only_teacher = partial(evaluate, models[""], args=args) if "" in models else None
        run.evaluate_with(partial(evaluate, student, args=args), student.save, only_teacher)
        for name in filter(None, models if data.dev and run.needs_baselines else ()):
            run.report_baseline(f"teacher {name}", *evaluate(models[name], data.dev, args))  # type: ignore[arg-type]

        unchecked = list(servers)
        for step in run.steps(rows, student.weights, [optimizer], scaler):
            prompts = step_prompts(data.train, step, args)
            try:
                while unchecked:  # now that `run.state` is restored
                    name = unchecked.pop()
                    servers[name].check_weights(data.train[0], run.state.setdefault(f"served {name}", {}))
                metrics = train_step(student, {**models, **servers}, optimizer, scaler, prompts, step, args, run)
            except (ServerError, common.Interrupted) as error:  # Every rank gets it, before the update.
                run.save_and_stop(step - 1, str(error))
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, split, args))
        run.finish()


def pair_teachers(student: common.Model, models: list[common.Model], servers: dict[str, Server], args: Args) -> None:
    """As `common.pair_models`, for several teachers: all come to share the student's template and vocabulary."""
    tokenizers = by_name(args.served_tokenizer)
    if tokenizers.keys() - servers.keys():
        raise common.Mistake("--served-tokenizer needs the NAME that its server has in --teacher")
    for model in models:  # Any template that the student takes must be there before the first is compared with it.
        student.adopt(model.template_for(student), model.stop_ids)
    for name, server in servers.items():
        server.pair(student, tokenizers.get(name), args)
    for model in models:
        common.pair_models(model, student)
    for server in servers.values():
        server.in_own_template = common.TeacherPrompts(student, server.tokens)


def check_rows(train: common.Split, student: common.Model, servers: dict[str, Server], args: Args) -> str:
    """Refuse rows that training would fail on. Returns a hash of their teachers' names, which a resumed run checks."""
    known, names, has_reward = by_name(args.teacher), [], not args.reward_weight
    for index in range(len(train)):
        example = train[index].with_answer([])
        name = teacher_of(example, args)
        where = f"row {example.index + 1:,} of --train"
        if name not in known:
            raise common.Mistake(f"{where} has {name!r} in {args.teacher_column!r}, but --teacher has {list(known)}")
        if server := servers.get(name):  # vLLM needs room to generate one more token.
            needed = len(server.in_own_template(example).prompt) + student.sampling_limit(example) + 1
            if needed > server.context:
                problem = f"{where} may need {needed:,} tokens, but {server.address} takes {server.context:,}"
                raise common.Mistake(f"{problem}. Raise its --max-model-len, or lower --max-new-tokens")
        names.append(name)
        has_reward = has_reward or reward(example, student, args) is not None
    if not has_reward:
        raise common.Mistake("--reward-weight needs rows with a gold value, or an --answer that says how to judge them")
    for name in known:
        if name not in names:
            raise common.Mistake(f"no row of --train has {name!r} in {args.teacher_column!r}; drop that --teacher")
        common.say(f"{known[name]} teaches {names.count(name):,} prompts, each in a group of {args.group_size}.")
    return f"{zlib.crc32(json.dumps(names).encode()):08x}"


def evaluate(model: common.Model, split: common.Split, args: Args) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy on the references, and the metrics of the model's answers: in all, and on each teacher's rows."""

    def cross_entropy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(logits, labels, reduction="none")}

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(cross_entropy, model(batch), batch.labels)

    scores, predictions = common.evaluate(model, split, sums, sample, args)
    for name in by_name(args.teacher):
        taught = [prediction for prediction in predictions if teacher_of(split[prediction.place], args) == name]
        scores |= labelled(common.mean_scores(taught), name)
    return scores, predictions


# --- The same in every script: sampling and the optimizer ---


def pick(logits: Tensor, history: Tensor, uniform: Tensor, args: Args) -> Tensor:
    """The next token of each row: logits [B, V], the tokens so far [B, L] and a uniform number each [B] -> [B]."""
    penalty = args.repetition_penalty
    if penalty != 1:
        seen = logits.gather(1, history)
        lowered = torch.where(seen > 0, seen / penalty, seen * penalty)
        logits = logits.scatter(1, history, lowered)
    if args.temperature == 0:
        return logits.argmax(-1)
    vocabulary = logits.shape[-1]
    if 0 < args.top_k < vocabulary:
        least = logits.topk(args.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probs = (logits / args.temperature).softmax(-1)
    if args.top_p < 1:
        ranked, order = probs.sort(dim=-1, descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= args.top_p  # The token that crosses the threshold stays.
        probs = probs.scatter(1, order, ranked.masked_fill(beyond, 0))
    cdf = probs.cumsum(-1, dtype=torch.float64)
    drawn = uniform[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, drawn, right=True)
    return tokens[:, 0].clamp(max=vocabulary - 1)  # only reached by NaN, which the loss then reports


def sampling_loop(decoder: common.Decoder, uniform: Tensor, stop_ids: Tensor, args: Args) -> Tensor:
    """From a uniform number for each row and step, [B, steps], to a token for each, or -1 past an answer's end."""
    answers = torch.full_like(uniform, -1, dtype=torch.long)
    rows = torch.arange(len(answers), device=answers.device)  # those that are still in the decoder
    running = torch.ones_like(rows, dtype=torch.bool)
    tokens = None
    for i in range(args.max_new_tokens):
        logits = decoder.next_logits(tokens)
        tokens = decoder.call(pick, logits, decoder.history, uniform[:, i], args)  # On a GPU, this replays a graph.
        answers[rows, i] = tokens
        running &= torch.isin(tokens, stop_ids, invert=True)
        kept = decoder.drop_finished(running)
        rows, running = rows[kept], running[kept]
        tokens, uniform = tokens[kept], uniform[kept]
        if len(rows) == 0:
            break
    ends = torch.isin(answers, stop_ids)  # A finished row may have stayed for a few more steps.
    ends_before = ends.cumsum(1) - ends.long()
    return answers.masked_fill(ends_before > 0, -1)


def sample(model: common.Model, examples: Sequence[common.Example], key: Sequence[int], args: Args) -> list[list[int]]:
    """An answer to each prompt, with its stop token if it got there. It doesn't depend on the other rows or ranks."""
    uniform = common.uniform_numbers(examples, key, args.max_new_tokens)
    stop_ids = common.to_device(model.stop_ids)
    answers: list[list[int]] = []
    for prompts, decoder in model.decoders(examples, args.max_new_tokens):  # all at once, if their KV cache fits
        first = len(answers)
        tokens = sampling_loop(decoder, uniform[first : first + len(prompts)], stop_ids, args)
        answers += [[token for token in row if token >= 0] for row in tokens.tolist()]
    return answers


def adamw(weights: Iterable[Tensor], args: Args) -> torch.optim.AdamW:
    weights = list(weights)
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": args.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=args.betas, fused=True)


def learning_rate(peak: float, step: int, total_steps: int, args: Args) -> float:
    """At a step, counted from 1. The first step after the warm-up has the peak."""
    warmup = int(args.warmup)
    if args.warmup < 1:
        warmup = round(args.warmup * total_steps)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "noam": math.sqrt(1 - progress),  # as PromptKD's code names it; not the Transformer's inverse square root
    }
    floor = 0.0
    if args.schedule in ("cosine", "noam"):
        floor = min(peak, 1e-7)
    return floor + (peak - floor) * shares[args.schedule]


def update(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, lr: float, args: Args) -> float:
    """Clip, step and clear the gradients. Returns their norm before clipping. The scaler acts only in fp16."""
    weights = []
    for group in optimizer.param_groups:
        group["lr"] = lr
        weights += group["params"]
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(weights, args.clip or math.inf)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm.item()


if __name__ == "__main__":
    common.launch(main, Args)
