"""What stands behind common.py, one job a module. Scripts import common.py and nothing from here.

Imports only point down: run/, then model/, then data/, then the modules in this folder. See docs/design.md.
"""
