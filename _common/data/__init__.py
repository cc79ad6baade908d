"""From files to batches of token ids, and from answers to scores. Nothing here knows of weights."""
