"""PromptKD (arXiv 2402.12842) from nothing. promptkd.py gives the same losses, with evaluation, resuming and speed.

    torchrun --nproc_per_node 2 examples/promptkd_minimal.py --teacher gpt2 --student distilgpt2 --prompts prompts.txt

The file has a prompt on each line. q is the student, p_P the teacher under the soft prompt P, and p_0 the bare teacher.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q), summed over the positions: [N, V], [N, V] -> one number."""
    log_p, log_q = p_logits.log_softmax(-1), q_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum()


@torch.no_grad()
def sample(model: Any, prompt: Tensor, eos: int, args: argparse.Namespace) -> Tensor:
    """An answer to one prompt, a token at a time."""
    answer: list[Tensor] = []
    ids = prompt
    kv_cache: dict[str, Any] = {}  # under the name that the model gives it
    while len(answer) < args.max_new_tokens and not (answer and answer[-1] == eos):
        kv_cache = dict(model(ids[None], use_cache=True, **kv_cache))
        logits = kv_cache.pop("logits")[0, -1]
        ids = logits.argmax()[None] if args.greedy else torch.multinomial(logits.softmax(-1), 1)
        answer.append(ids)
    return torch.cat(answer)


def main(args: argparse.Namespace) -> None:
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    torch.manual_seed(rank)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.student)
    load: Any = AutoModelForCausalLM.from_pretrained  # It leaves dropout off.
    teacher = load(args.teacher, dtype=torch.float32).to(device).requires_grad_(False)
    student = nn.parallel.DistributedDataParallel(load(args.student, dtype=torch.float32).to(device))

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer.encode(text), device=device)

    prompts = [encode(line) for line in Path(args.prompts).read_text("utf-8").splitlines() if line.strip()]
    embed = teacher.get_input_embeddings()
    soft_prompt = nn.Parameter(embed(encode(args.prompt_init)))  # P, [m, D]
    prompt_optimizer = torch.optim.AdamW([soft_prompt], args.lr, weight_decay=0)
    student_optimizer = torch.optim.AdamW(student.parameters(), args.lr, weight_decay=0)

    # Each of these gives the logits that predict an answer's tokens, [N, V].
    def plain(model: Any, prompt: Tensor, answer: Tensor) -> Tensor:
        return model(torch.cat([prompt, answer[:-1]])[None]).logits[0, -len(answer) :]

    def prompted(prompt: Tensor, answer: Tensor) -> Tensor:
        embeddings = torch.cat([soft_prompt, embed(prompt), embed(answer[:-1])])
        return teacher(inputs_embeds=embeddings[None]).logits[0, -len(answer) :]

    def update(optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for step in range(1, args.steps + 1):
        # 1. The student answers this rank's prompts.
        first = ((step - 1) * ranks + rank) * args.rows_per_rank
        batch = [prompts[row % len(prompts)] for row in range(first, first + args.rows_per_rank)]
        rows = [(prompt, sample(student.module, prompt, tokenizer.eos_token_id, args)) for prompt in batch]
        tokens = torch.tensor(sum(len(answer) for _, answer in rows), device=device)
        dist.all_reduce(tokens)
        losses = torch.zeros(2, device=device)

        # 2. P minimises KL(p_P || q), and at first KL(p_P || p_0) too.
        for row in rows:
            with torch.no_grad():
                q, p_0 = plain(student.module, *row), plain(teacher, *row)
            p_P = prompted(*row)
            loss = (kl(p_P, q) + (1 - step / args.steps) * kl(p_P, p_0)) / tokens
            loss.backward()
            losses[0] += loss.detach()
        dist.all_reduce(soft_prompt.grad)
        update(prompt_optimizer)

        # 3. The student minimises KL(q || p_P), under the new P.
        for row in rows:
            with torch.no_grad():
                p_P = prompted(*row)
            loss = kl(plain(student, *row), p_P) / tokens
            (loss * ranks).backward()  # DDP averages the ranks' gradients, and we want their sum.
            losses[1] += loss.detach()
        update(student_optimizer)

        dist.all_reduce(losses)
        if rank == 0:
            print(f"step {step}: prompt loss {losses[0]:.6f}, student loss {losses[1]:.6f}", flush=True)
    if rank == 0:
        student.module.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--teacher", "--student", "--prompts"):
        parser.add_argument(name, required=True)
    parser.add_argument("--out", default="runs/minimal")
    parser.add_argument("--prompt-init", default="Suppose you are a student.", help="the text that P starts as")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows-per-rank", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--greedy", action="store_true")
    flags = parser.parse_args()
    if Path(flags.out).exists():
        parser.error(f"{flags.out} exists, and would be overwritten; give another --out")
    main(flags)
