"""The folder that a run writes: its claim, its checkpoints and its log. Nothing here knows of models."""
