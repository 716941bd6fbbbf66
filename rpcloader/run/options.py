"""The options that `rpcloader run` takes as flags, and the rewording of advice to name those."""

import dataclasses
import functools
import pkgutil
import re
import shlex
from typing import Any, Literal, NamedTuple

from rpcloader.net.pool_options import PoolOptions
from rpcloader.trainer.epochs.loader_options import LoaderFields


class Keyword(NamedTuple):
    """An option's type and default, as Python declares them."""

    kind: Any
    default: object = None


POOL_KEYWORDS = {
    field.name: Keyword(field.type, field.default)
    for field in dataclasses.fields(PoolOptions)
    if field.name != "required_env"  # Only unpickling sets this one.
}
LOADER_KEYWORDS = {
    name: Keyword(kind, LoaderFields._field_defaults[name])
    for name, kind in LoaderFields.__annotations__.items()
    # --workers names the nodes, and a program that isn't edited moves its own batches.
    if not name.startswith(("workers", "device"))
} | {
    # These replace the values that the program gives to torch's class.
    "num_workers": Keyword(int),
    "prefetch_factor": Keyword(int),
    "multiprocessing_context": Keyword(Literal["fork", "spawn"]),
}
KEYWORDS = POOL_KEYWORDS | LOADER_KEYWORDS | {"all_loaders": Keyword(bool, False)}

_NAME = rf"(?:{'|'.join(KEYWORDS)})\b"
# A keyword counts as advice only in these forms, so that "it has num_workers=0" stays as it is.
_ADVICE = re.compile(
    rf"WorkerPool\((?P<call>{_NAME}=[^()]*)\)"
    rf"|(?:the pool's )?`(?P<quoted>{_NAME})`"
    rf"|(?P<verb>\b(?i:pass|set|use|raise|or) )"
    rf"(?P<bare>{_NAME}(?:=(?:\"[^\"]*\"|\[[^]]*]|\w+))?)"
)


@dataclasses.dataclass(frozen=True)
class NamedFunction:
    """The value of --setup. Its module is imported late, once the program has set its path."""

    name: str

    def __call__(self) -> object:
        return pkgutil.resolve_name(self.name)()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (pkgutil.resolve_name(self.name),)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def advising_flags(text: str) -> str:
    """Rewords a message's advice: `pass WorkerPool(verify=False)` becomes `pass --no-verify`."""
    return _ADVICE.sub(_as_flag, text)


def _as_flag(advice: re.Match[str]) -> str:
    name, _, value = (advice["call"] or advice["quoted"] or advice["bare"]).partition("=")
    if advice["bare"] and not value and "_" not in name and name != "lookahead":
        return advice[0]  # It is an ordinary word, as in "or verify the files".
    words = [flag_of(f"no_{name}" if value == "False" else name)]
    if value not in ("True", "False") and (bare_value := value.strip('[]".')):
        words.append(shlex.quote(bare_value))
    return (advice["verb"] or "") + " ".join(words)
