"""From stored weights to logits, and back. Nothing here knows of data files or run folders."""
