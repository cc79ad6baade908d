"""Decoding alone: our loops, or generate(), on the same batches of prompts."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from workload import DEVICE, DTYPE, PRECISION, Meter, flags, prompts


def ours(args, seq2seq):
    sys.path.insert(0, args.code)
    import common
    import seq2seq_ft

    settings = seq2seq_ft.Args(
        model=args.student,
        max_prompt_length=args.max_prompt_length,
        max_new_tokens=args.max_new_tokens,
        temperature=0.0,
        beams=4 if args.mode == "beam" else 1,
        dtype=PRECISION,
    )
    model = common.Model(args.student, settings, trained=False, seq2seq=seq2seq)
    model.load()

    def decode(texts, step):
        examples = [common.Example(model.tokenizer.encode(text), [], place=i) for i, text in enumerate(texts)]
        if args.mode == "beam":
            return seq2seq_ft.beam_search(model, examples, settings)
        return seq2seq_ft.sample(model, examples, (args.seed, step + 1), settings)  # the same in every script

    return decode


def theirs(args, seq2seq):
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, padding_side="right" if seq2seq else "left")
    tokenizer.pad_token, end = tokenizer.pad_token or tokenizer.eos_token, tokenizer.eos_token_id
    kind = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    model = kind.from_pretrained(args.student, dtype=DTYPE).to(DEVICE).eval()
    options = {"num_beams": 4 if args.mode == "beam" else 1}

    def decode(texts, step):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        out = model.generate(**batch, **options, max_new_tokens=args.max_new_tokens, pad_token_id=end)
        answers = out[:, 1 if seq2seq else batch.input_ids.shape[1] :].tolist()
        return [answer[: answer.index(end) + 1] if end in answer else answer for answer in answers]

    return decode


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("side", choices=["ours", "generate"])
    parser.add_argument("mode", choices=["greedy", "beam"])
    args = parser.parse_args()
    torch.manual_seed(0)
    decode = (ours if args.side == "ours" else theirs)(
        args, AutoConfig.from_pretrained(args.student).is_encoder_decoder
    )
    texts, tokens = prompts(args, AutoTokenizer.from_pretrained(args.tokenizer)), []
    meter = Meter()
    for step in range(args.steps):
        tokens.append(sum(map(len, decode(texts[step * args.batch_size : (step + 1) * args.batch_size], step))))
        meter.end_step()
    meter.report("Ours" if args.side == "ours" else "`generate()`", tokens)


if __name__ == "__main__":
    main()
