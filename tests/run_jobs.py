"""Runs a file's jobs one after another on the ranks of a single torchrun. See helpers.run_on_ranks."""

import importlib
import json
import sys
from pathlib import Path

import common


def main(_):
    for name, words in jobs:
        script = importlib.import_module(name)
        script.main(common.parse_flags(script.Args, words))


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv.pop()).read_text())
    common.launch(main, common.Args)
