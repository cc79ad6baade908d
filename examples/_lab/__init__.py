"""The parts of lab.py."""
