"""Reads the user's flags for sbatch, and refuses those that would break one job for each node."""

import re
import shlex
from collections.abc import Iterable

_EXAMPLE = "'-p cpu -c 16 --mem 32G -t 1:00:00'"
_ONE_NODE = "each job is one node, and max_nodes says how many there may be"
_OWN_LOGS = "the pool keeps its launchers' logs, to show them when one fails"
_OWN_SCRIPT = "the pool gives sbatch its own script"
_MUST_SUBMIT = "the pool needs sbatch to submit a job and return"
# The short flags that take no value.
_SWITCHES = "HOsv"
# By long name: the short one, and why not.
_REFUSED = {
    "array": ("a", _ONE_NODE),
    "nodes": ("N", _ONE_NODE),
    "job-name": ("J", "the pool knows its own jobs by their name; try --comment"),
    "output": ("o", _OWN_LOGS),
    "error": ("e", _OWN_LOGS),
    "wrap": ("", _OWN_SCRIPT),
    "clusters": ("M", "the jobs must run on the cluster that squeue shows"),
    "requeue": ("", "the pool replaces a pre-empted job itself"),
    "wait": ("W", _MUST_SUBMIT),
    "test-only": ("", _MUST_SUBMIT),
    "quiet": ("Q", "the pool reads the job's id from what sbatch prints"),
    "help": ("h", _MUST_SUBMIT),
    "usage": ("", _MUST_SUBMIT),
    "version": ("V", _MUST_SUBMIT),
}


def parse_sbatch_flags(flags: str | Iterable[str]) -> tuple[str, ...]:
    """Text is split as a shell would split it, but nothing in it is expanded or run."""
    try:
        words = tuple(shlex.split(flags) if isinstance(flags, str) else flags)
    except ValueError as error:
        raise ValueError(f"can't split the sbatch flags {flags!r}: {error}") from None
    if not all(isinstance(word, str) and "\0" not in word for word in words):
        raise TypeError(f"the sbatch flags must be text, such as {_EXAMPLE}, not {flags!r}")
    before = ""
    for word, following in zip(words, (*words[1:], ""), strict=False):
        # sbatch would take a word that is no flag's value for the script to run.
        may_be_value = re.fullmatch(r"-\w|--[\w-]+", before)
        if word in (":", "--") or not (word.startswith("-") or may_be_value):
            raise ValueError(f"{word!r} is no flag of sbatch. Give only flags, as in {_EXAMPLE}")
        is_one_node = {word, word + following} & {"-N1", "--nodes=1", "--nodes1"}
        for name, (letter, reason) in _REFUSED.items():
            # sbatch takes letters in a bundle, and any beginning of a long name.
            is_short = letter and re.match(f"-[{_SWITCHES}]*{letter}", word)
            is_long = word.startswith("--") and f"--{name}".startswith(word.partition("=")[0])
            if (is_short or is_long) and not is_one_node:
                raise ValueError(f"leave {word!r} out of the sbatch flags: {reason}")
        before = word
    return words
