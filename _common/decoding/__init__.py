"""The forward passes of generation. The scripts' own loops pick the tokens."""
