"""The folder that a run writes: its config, its checkpoints and its log. Nothing here knows of models."""
