"""From files to batches of token ids. Nothing here knows of weights."""
