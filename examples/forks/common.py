"""Lets the scripts in this folder find the real common.py, two folders up. Elsewhere they use the installed one."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
del sys.modules[__name__]
sys.modules[__name__] = importlib.import_module("common")
