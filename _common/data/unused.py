"""Flags about rows that would otherwise do nothing, or less than they say, without a word."""

from collections.abc import Mapping, Sequence

from ..args import Args
from ..fields import formatted_fields
from ..ranks import warn
from .files import refuse_in_new_runs, renames, rows_as_named


def check_row_flags(args: Args, sources: Mapping[str, Sequence[str]]) -> None:
    """`sources` are those that the run reads, under the Hub's names for their splits."""
    for option, template in (("--template", args.template), ("--target", args.target)):
        for name in formatted_fields(template):
            advice = f"Write {{{name}}} alone, and {{{{ or }}}} for a brace in the text"
            refuse_in_new_runs(f"{option} gives {{{name}}} a format, but fields go in as they are. {advice}", args)
    for option, limit in (("--train-limit", args.train_limit), ("--eval-limit", args.eval_limit)):
        if limit and limit > 1 and limit != int(limit):
            warn(f"{option} {limit} counts rows, so it means {int(limit)}; a share is under 1")
    if args.columns:
        _check_columns(args, sources)


def _check_columns(args: Args, sources: Mapping[str, Sequence[str]]) -> None:
    """A test file may lack the answer, and a second file may have the new name already. But some row has the old."""
    new_names = renames(args)
    if len(new_names) < len({pair.lower().replace(" ", "") for pair in args.columns}):
        refuse_in_new_runs(f"--columns {' '.join(args.columns)} renames a field twice; see --template", args)

    fields = {split: _fields_of(given, args, split) for split, given in sources.items()}
    everywhere = set().union(*fields.values())
    for old, new in new_names.items():
        problem = f"--columns {new}={old}: no row has the field {old!r}; the fields are {sorted(everywhere)[:50]}"
        if old not in everywhere and args.steps == 0:  # The command that trained may be reused to score.
            warn(problem)
        elif old not in everywhere:
            refuse_in_new_runs(problem, args)
        elif "train" in fields and not fields["train"] & {old, new}:
            warn(f"--columns {new}={old}: no row of --train has the field {old!r}")


def _fields_of(sources: Sequence[str], args: Args, split: str) -> set[str]:
    """The names in the rows, read until all that --columns renames have been seen."""
    new_names = renames(args)
    wanted = set(new_names)
    seen: set[str] = set()
    merges = len(set(new_names.values())) < len(new_names)
    for where, row in rows_as_named(sources, args, split):
        seen.update(row)
        if merges:
            _check_no_clash([new_names[old] for old in wanted & row.keys()], where, args)
        if wanted <= seen:
            break
    return seen


def _check_no_clash(targets: list[str], where: str, args: Args) -> None:
    if len(set(targets)) < len(targets):
        refuse_in_new_runs(f"{where}: --columns gives two fields one name; join them with --template", args)
