"""Parameter-efficient fine-tuning: LoRA, adapters, and prompt and prefix tuning."""
