"""PromptKD the plain way, with the published code's costs: the baseline for speed and memory.

Per micro-batch: generate(), every row padded to the full length, three teacher and two student
forward passes, float32 softmax over every position. On a GPU it keeps no float32 master weights,
which favours it. The paper's setting is --micro-batch-size 2; the fair one is the largest that fits.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from workload import DEVICE, DTYPE, WARM_UP_STEPS, Meter, draw_as_we_do, flags, prompts

SOFT_PROMPT_LENGTH = 7


def kl(p_logits: torch.Tensor, q_logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    log_p = F.log_softmax(p_logits, -1, dtype=torch.float32)
    log_q = F.log_softmax(q_logits, -1, dtype=torch.float32)
    return ((log_p.exp() * (log_p - log_q)).sum(-1) * mask).sum() / mask.sum()


def main() -> None:
    args = flags(__doc__).parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, padding_side="left")
    tokenizer.pad_token, eos = tokenizer.eos_token, tokenizer.eos_token_id
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=DTYPE).to(DEVICE).eval()
    teacher = AutoModelForCausalLM.from_pretrained(args.teacher, dtype=DTYPE).to(DEVICE).eval().requires_grad_(False)
    draw_as_we_do(student, args, tokenizer)
    embed = teacher.get_input_embeddings()
    soft_prompt = embed.weight[:SOFT_PROMPT_LENGTH].clone().requires_grad_()
    optimizers = [torch.optim.AdamW(p, lr=1e-12, fused=True) for p in ([soft_prompt], student.parameters())]
    length = args.max_prompt_length + args.max_new_tokens

    def prompted_teacher(ids: torch.Tensor) -> torch.Tensor:
        embeddings = torch.cat([soft_prompt.expand(len(ids), -1, -1), embed(ids)], 1)
        return teacher(inputs_embeds=embeddings, use_cache=False).logits[:, SOFT_PROMPT_LENGTH:]

    def micro_step(texts: list[str]) -> int:
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        sampled = student.generate(
            **batch, do_sample=True, top_k=0, max_new_tokens=args.max_new_tokens, pad_token_id=eos, eos_token_id=eos
        )[:, batch.input_ids.shape[1] :]
        ids, mask = torch.full((len(texts), length), eos), torch.zeros(len(texts), length)
        for row, (prompt, response) in enumerate(zip(tokenizer(texts).input_ids, sampled.tolist(), strict=True)):
            sequence = prompt + (response[: response.index(eos) + 1] if eos in response else response)
            ids[row, : len(sequence)] = torch.tensor(sequence)
            mask[row, len(prompt) - 1 : len(sequence) - 1] = 1
        ids, mask = ids.to(DEVICE), mask.to(DEVICE)

        logits = prompted_teacher(ids)
        with torch.no_grad():
            bare_logits = teacher(ids, use_cache=False).logits
            student_logits = student(ids, use_cache=False).logits
        (kl(logits, bare_logits, mask) + kl(logits, student_logits, mask)).backward()
        del logits, bare_logits, student_logits
        with torch.no_grad():
            target = prompted_teacher(ids)
        kl(student(ids, use_cache=False).logits, target, mask).backward()
        return int(mask.sum())

    texts, tokens = prompts(args, tokenizer), []
    meter = Meter()
    for first in range(0, len(texts), args.batch_size):
        batch = texts[first : first + args.batch_size]
        size = args.micro_batch_size
        if len(tokens) < WARM_UP_STEPS:  # One pass warms up as well as several, and a whole step takes minutes.
            batch = batch[:size]
        tokens.append(sum(micro_step(batch[i : i + size]) for i in range(0, len(batch), size)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        meter.end_step()
    meter.report(f"Plain loop, micro-batch {args.micro_batch_size}", tokens)


if __name__ == "__main__":
    main()
