"""Reads the user's flags for sbatch, and refuses those that would break one job for each node."""

import re
from collections.abc import Iterable, Sequence

from rpcloader.system.text import split_words

_EXAMPLE = "'-p cpu -c 16 --mem 32G -t 1:00:00'"
_ONE_NODE = "each job is one node, and max_nodes says how many there may be"
_OWN_LOGS = "the pool keeps its launchers' logs, to show them when one fails"
_OWN_SCRIPT = "the pool gives sbatch its own script"
_MUST_SUBMIT = "the pool needs sbatch to submit a job and return"
# The short flags that take no value.
_SWITCHES = "HOsv"
# Each refused flag's long name, with its letter and the reason.
_REFUSED = {
    "array": ("a", _ONE_NODE),
    "nodes": ("N", _ONE_NODE),
    "job-name": ("J", "the pool knows its own jobs by their name; try --comment"),
    "output": ("o", _OWN_LOGS),
    "error": ("e", _OWN_LOGS),
    "wrap": ("", _OWN_SCRIPT),
    "requeue": ("", "the pool replaces a pre-empted job itself"),
    "wait": ("W", _MUST_SUBMIT),
    "test-only": ("", _MUST_SUBMIT),
    "quiet": ("Q", "the pool reads the job's id from what sbatch prints"),
    "help": ("h", _MUST_SUBMIT),
    "usage": ("", _MUST_SUBMIT),
    "version": ("V", _MUST_SUBMIT),
}


def parse_sbatch_flags(flags: str | Iterable[str]) -> tuple[str, ...]:
    words = split_words(flags, "the sbatch flags", _EXAMPLE)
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
    cluster = cluster_in(words)
    if "," in cluster or cluster == "all":
        raise ValueError(f"name one cluster in the sbatch flags, not {cluster!r}")
    return words


def cluster_in(words: Sequence[str]) -> str:
    """Returns the value of the last -M or --clusters, or nothing."""
    cluster = ""
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if found := re.fullmatch(f"-[{_SWITCHES}]*M(.*)|--clusters?(?:=(.*))?", word):
            cluster = found[1] or found[2] or following
    return cluster
