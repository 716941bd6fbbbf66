"""Reads, writes and pickles the global state of absl's flags, gin and Hydra.

None of these packages is imported unless the program has used it.
"""

import copy
import importlib
import pkgutil
import sys
import types
from typing import Any, NamedTuple

from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.payload.variables import MISSING

# The entry that says that absl has parsed the command line. No flag can have an empty name.
_PARSED = ""
_STAND_IN_HELP = "Defined in the trainer."


def read_flags(flags: Any) -> dict[Any, Any]:
    values = flags.FLAGS
    # absl's own flags would reconfigure its logging, and bear on no sample.
    by_module = values.flags_by_module_dict().items()
    own = {id(flag) for module, found in by_module if module.startswith("absl.") for flag in found}
    entries = {name: values[name].value for name in sorted(values) if id(values[name]) not in own}
    return entries | {_PARSED: values.is_parsed()}


def is_stock_flag(name: str, _: object) -> bool:
    """Whether a flag is left out. Until absl has parsed, only flags that were given can be read."""
    values = sys.modules["absl.flags"].FLAGS
    return not (values.is_parsed() or (name != _PARSED and values[name].present))


def write_flag(flags: Any, name: str, value: object) -> None:
    values = flags.FLAGS
    if name == _PARSED:
        vars(values)["__flags_parsed"] = value  # unparse_flags() would reset every flag too.
    elif value is MISSING:
        delattr(values, name)
    elif name in values:
        values[name].value = value
    else:
        # The script defines this flag, or a module that has yet to be imported here. absl lets a
        # flag that allows overriding be defined again, and keeps it if it has been given a value.
        define = flags.DEFINE_boolean if type(value) is bool else flags.DEFINE_string
        define(name, None, _STAND_IN_HELP, allow_override=True)
        values[name].value, values[name].using_default_value = value, False


def read_gin_bindings(config: Any) -> dict[Any, Any]:
    """Returns the values by the configurable's scope and selector, and the parameter's name."""
    return {(key, name): v for key, bound in config._CONFIG.items() for name, v in bound.items()}


def write_gin_binding(config: Any, key: Any, value: object) -> None:
    bound = config._CONFIG.setdefault(key[0], {})
    if value is MISSING:
        del bound[key[1]]
    else:
        bound[key[1]] = value


def write_gin_constant(config: Any, name: str, value: object) -> None:
    if value is MISSING:
        config._CONSTANTS.pop(name)
    else:
        config._CONSTANTS[name] = value


class GinReference(NamedTuple):
    """Stands for an `@name` or a `%name` in a binding, which holds gin's locks.

    gin resolves a reference by deep-copying it, at each call of the configurable that has it.
    """

    scoped_selector: str
    evaluate: bool
    # What the reference names. Unpickling that imports its module, which as a rule registers it.
    target: Any
    name: str
    module: str | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        config = importlib.import_module("gin.config")
        selector = f"{self.module}.{self.name}" if self.module else self.name
        if selector not in config._REGISTRY:  # Only the script has registered the target.
            with config.unlock_config():
                config.external_configurable(self.target, self.name, self.module)
        scopes = self.scoped_selector.split("/")[:-1]
        reference = config.ConfigurableReference("/".join([*scopes, selector]), self.evaluate)
        return copy.deepcopy(reference, memo)


def reduce_library_object(part: Any) -> Reduction | None:
    """Reduces those objects of absl, gin and loguru that refuse to be pickled."""
    kind = type(part)
    if kind.__name__ == "FlagValues" and kind.__module__.startswith("absl."):
        is_global = part is sys.modules["absl.flags"].FLAGS
        return (pkgutil.resolve_name, ("absl.flags:FLAGS",)) if is_global else None
    if kind.__name__ == "Core" and kind.__module__ == "loguru._logger":
        is_global = part is sys.modules["loguru"].logger._core  # The core holds the sinks.
        return (pkgutil.resolve_name, ("loguru:logger._core",)) if is_global else None
    if kind.__name__ == "ConfigurableReference" and kind.__module__ == "gin.config":
        found = part.configurable
        target = None if found.module == "gin" else found.wrapped  # Every node has gin's own.
        return GinReference, (part.scoped_selector, part.evaluate, target, found.name, found.module)
    return None


def is_gin_wrapper(function: types.FunctionType) -> bool:
    """Whether @gin.configurable made the function, which must then use the node's own gin."""
    return function.__globals__.get("__name__") == "gin.config"


def read_hydra_config(hydra_config: Any) -> dict[Any, Any]:
    return {"cfg": hydra_config.HydraConfig.instance().cfg}


def write_hydra_config(hydra_config: Any, name: str, value: object) -> None:
    setattr(hydra_config.HydraConfig.instance(), name, value)
