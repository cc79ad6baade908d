"""Fine-tuning with TRL's SFTTrainer: the peer for sft.py. Needs `trl`."""

import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer
from trl_on_policy import Stopwatch
from workload import DEVICE, flags, rows


def main() -> None:
    args = flags(__doc__).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    found, stopwatch = rows(args, tokenizer, answers=True), Stopwatch()
    model = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)  # with bf16 autocast on a GPU
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with tempfile.TemporaryDirectory() as out:
        config = SFTConfig(
            output_dir=out,
            max_steps=args.steps,
            learning_rate=1e-12,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=args.micro_batch_size,
            gradient_accumulation_steps=args.batch_size // args.micro_batch_size,
            bf16=DEVICE.type == "cuda",
            use_cpu=DEVICE.type == "cpu",
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(found)
        SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[stopwatch]).train()
    lengths = [len(tokenizer.encode(row["completion"])) + 1 for row in found]
    tokens = [sum(lengths[i : i + args.batch_size]) for i in range(0, len(lengths), args.batch_size)]
    stopwatch.report(f"TRL's SFTTrainer, micro-batch {args.micro_batch_size}", tokens)


if __name__ == "__main__":
    main()
