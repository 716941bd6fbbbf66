"""The module-level switches and registries of libraries that bear on loading.

A forked worker inherits what the trainer has set there. To send one more, add it to the table.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rpcloader.payload.variables import MISSING, VariablePath
from rpcloader.usercode.library_settings import configuration

Entries = dict[Any, Any]

_STOCK_COLLATIONS: dict[object, str] = {
    torch.Tensor: "collate_tensor_fn",
    np.ndarray: "collate_numpy_array_fn",
    (np.bool_, np.number, np.object_): "collate_numpy_scalar_fn",
    **dict.fromkeys((str, bytes), "collate_str_fn"),
    float: "collate_float_fn",
    int: "collate_int_fn",
}


class LibrarySetting(NamedTuple):
    module: str
    # Given the module, returns all of the entries that are in force.
    read: Callable[[Any], Entries]
    # Given the module, sets one entry, or removes it if the value is MISSING.
    write: Callable[[Any, Any, Any], None]
    # Whether the library makes this entry itself.
    is_stock: Callable[[Any, Any], bool]
    # Whether the setting holds the program's own configuration, as the command line does. The
    # user's modules can read it while they are imported, a node can't do without it, and it may
    # hold secrets.
    is_configuration: bool = False

    def changes(self) -> Entries | None:
        """Returns the entries that the program has made in this process, if any."""
        module = sys.modules.get(self.module)
        try:
            entries = self.read(module) if module else {}
        except AttributeError:
            return None  # This version of the library has no such setting.
        return {k: value for k, value in entries.items() if not self.is_stock(k, value)} or None


def _switches(module: str, **defaults: object) -> LibrarySetting:
    return LibrarySetting(
        module,
        lambda m: {name: vars(m)[name] for name in defaults if name in vars(m)},
        setattr,
        lambda name, value: bool(value == defaults[name]),
    )


def _put(entries: Entries, key: object, value: object) -> None:
    if value is MISSING:
        entries.pop(key, None)
    else:
        entries[key] = value


def _is_from(value: object, *packages: str) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in packages


def _read_collations(collate: Any) -> Entries:
    """Returns the collations, with MISSING for a removed one, since that changes batches too."""
    return {**dict.fromkeys(_STOCK_COLLATIONS, MISSING), **collate.default_collate_fn_map}


def _is_stock_collation(kind: object, collate: Any) -> bool:
    return _is_from(collate, "torch") and collate.__name__ == _STOCK_COLLATIONS.get(kind)


def _write_image_format(image: Any, name: str, opener: Any) -> None:
    _put(image.OPEN, name, opener)
    others = [each for each in image.ID if each != name]
    image.ID[:] = others if opener is MISSING else [*others, name]


def _is_stock_safe_global(allowed: Any, _: object) -> bool:
    """Whether torch itself allows this class: its own, or one that a saved exception needs."""
    kind = allowed[0] if type(allowed) is tuple else allowed
    is_exception = isinstance(kind, type) and issubclass(kind, BaseException)
    return is_exception or _is_from(kind, "torch", "traceback")


def _write_safe_global(unpickler: Any, allowed: Any, value: object) -> None:
    change = unpickler._remove_safe_globals if value is MISSING else unpickler._add_safe_globals
    change([allowed])


def _write_error_handling(numpy: Any, kind: str, response: Any) -> None:
    if kind == "call":
        numpy.seterrcall(response)
    else:
        numpy.seterr(**{kind: response})


LIBRARY_SETTINGS = {
    "default_collate_fn_map": LibrarySetting(
        "torch.utils.data._utils.collate",
        _read_collations,
        lambda m, kind, collate: _put(m.default_collate_fn_map, kind, collate),
        _is_stock_collation,
    ),
    "safe globals": LibrarySetting(
        "torch._weights_only_unpickler",
        lambda m: dict.fromkeys(sorted(m._get_safe_globals(), key=repr), True),
        _write_safe_global,
        _is_stock_safe_global,
    ),
    "backends": _switches("torchvision", _image_backend="PIL", _video_backend="pyav"),
    "return type": _switches(
        "torchvision.tv_tensors._torch_function_helpers", _TORCHFUNCTION_SUBCLASS=False
    ),
    "kernels": LibrarySetting(
        "torchvision.transforms.v2.functional._utils",
        lambda m: {(f, t): k for f, by in m._KERNEL_REGISTRY.items() for t, k in by.items()},
        lambda m, key, kernel: _put(m._KERNEL_REGISTRY.setdefault(key[0], {}), key[1], kernel),
        lambda key, _: _is_from(key[1], "torch", "torchvision", "PIL"),
    ),
    "LOAD_TRUNCATED_IMAGES": _switches("PIL.ImageFile", LOAD_TRUNCATED_IMAGES=False),
    "MAX_IMAGE_PIXELS": _switches("PIL.Image", MAX_IMAGE_PIXELS=(1 << 30) // 4 // 3),
    "text limits": _switches("PIL.PngImagePlugin", MAX_TEXT_CHUNK=1 << 20, MAX_TEXT_MEMORY=1 << 26),
    "LOADING_STRATEGY": _switches("PIL.GifImagePlugin", LOADING_STRATEGY=0),
    "openers": LibrarySetting(
        "PIL.Image", lambda m: m.OPEN, _write_image_format, lambda _, o: _is_from(o[0], "PIL")
    ),
    "resolvers": LibrarySetting(
        "omegaconf",
        lambda m: m.basecontainer.BaseContainer._resolvers,
        lambda m, name, resolver: _put(m.basecontainer.BaseContainer._resolvers, name, resolver),
        lambda name, _: name.startswith("oc."),
    ),
    "seterr": LibrarySetting(
        "numpy",
        lambda m: {**m.geterr(), "call": m.geterrcall()},
        _write_error_handling,
        lambda kind, response: response == {"under": "ignore", "call": None}.get(kind, "warn"),
    ),
    "track_meta": _switches("monai.data.meta_obj", _TRACK_META=True),
    "caching": _switches("datasets.fingerprint", _CACHING_ENABLED=True),
    "useOptimized": LibrarySetting(
        "cv2",
        lambda m: {"useOptimized": m.useOptimized()},
        lambda m, _, value: m.setUseOptimized(value),
        lambda _, value: value,
    ),
    "FLAGS": LibrarySetting(
        "absl.flags",
        configuration.read_flags,
        configuration.write_flag,
        configuration.is_stock_flag,
        is_configuration=True,
    ),
    "bindings": LibrarySetting(
        "gin.config",
        configuration.read_gin_bindings,
        configuration.write_gin_binding,
        lambda *_: False,
        is_configuration=True,
    ),
    # The constants don't count as configuration, since gin refuses a module's constant if its name
    # is taken.
    "constants": LibrarySetting(
        "gin.config",
        lambda m: dict(m._CONSTANTS.items()),
        configuration.write_gin_constant,
        lambda name, _: name == "gin.REQUIRED",
    ),
    "HydraConfig": LibrarySetting(
        "hydra.core.hydra_config",
        configuration.read_hydra_config,
        configuration.write_hydra_config,
        lambda _, value: value is None,
        is_configuration=True,
    ),
}

# By their classes' modules, attributes in which a library's objects note their last call. No later
# call reads them, so a cache key leaves them out.
NOTES_OF_LAST_CALL = {"monai.data.image_reader": frozenset(["filenames"])}


def is_configuration(where: VariablePath) -> bool:
    return where.kind == "library" and LIBRARY_SETTINGS[where.path].is_configuration
