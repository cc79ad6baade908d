"""From a model's answers to metrics."""
