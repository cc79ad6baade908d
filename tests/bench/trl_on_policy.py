"""On-policy reverse-KL distillation with TRL's DistillationTrainer: the peer for kd.py. Needs `trl`."""

import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer
from workload import DEVICE, DTYPE, LOADING, Meter, draw_as_we_do, flags, prompts


class Stopwatch(Meter, TrainerCallback):
    def on_step_end(self, *_: object, **__: object) -> None:
        self.end_step()


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--cache", choices=["static"], help="compiles generate() on a GPU")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    student, stopwatch = AutoModelForCausalLM.from_pretrained(args.student, dtype=DTYPE, **LOADING), Stopwatch()
    draw_as_we_do(student, args, tokenizer)
    with tempfile.TemporaryDirectory() as out:
        trainer = DistillationTrainer(
            model=student,
            teacher_model=AutoModelForCausalLM.from_pretrained(args.teacher, dtype=DTYPE, **LOADING),
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"prompt": prompts(args, tokenizer)}),
            callbacks=[stopwatch],
            args=DistillationConfig(
                output_dir=out,
                max_steps=args.steps,
                learning_rate=1e-12,
                beta=1.0,
                shuffle_dataset=False,
                per_device_train_batch_size=args.micro_batch_size,
                gradient_accumulation_steps=args.batch_size // args.micro_batch_size,
                max_completion_length=args.max_new_tokens,
                cache_implementation=args.cache,
                pad_to_multiple_of=args.max_prompt_length if args.cache else None,  # one shape, one compilation
                bf16=DEVICE.type == "cuda",
                use_cpu=DEVICE.type == "cpu",
                gradient_checkpointing=False,
                disable_dropout=True,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        )
        trainer.train()
    key = "completions/mean_length"
    tokens = [log[key] * args.batch_size for log in trainer.state.log_history if key in log]
    cache = ", static cache" if args.cache else ""
    stopwatch.report(f"TRL's DistillationTrainer, micro-batch {args.micro_batch_size}{cache}", tokens)


if __name__ == "__main__":
    main()
