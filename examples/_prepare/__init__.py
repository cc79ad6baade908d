"""The parts of prepare.py: `reading` gives records, `sets` and `super_ni` make rows, and `writing` stores them."""
