"""Puts the fast paths into a worker's libraries, each as soon as it is imported."""

import functools
import importlib
import sys
from types import ModuleType

import wrapt

from rpcloader.fast import machine_code, switch

# A library's module, and the module here whose `install` is called with it.
_PATHS = {
    "PIL.Image": "resize",
    "PIL.JpegImagePlugin": "pillow_decoder",
    "PIL.PngImagePlugin": "pillow_decoder",
    "torchvision.transforms.transforms": "pipeline",
    "torchvision.transforms.v2._container": "pipeline",
    "torchvision.io.image": "array_decoders",
    "cv2": "array_decoders",
    "torchcodec.decoders._image_decoders": "array_decoders",
    "torchcodec.decoders._video_decoder": "video_decoder",
}


def install() -> None:
    for name in _PATHS:
        wrapt.register_post_import_hook(functools.partial(_prepare, name), name)


def prepare_for_workers() -> None:
    """Called before a fork, so that the kernels and paths are loaded once, not in each worker.

    A template outlives its workers, which makes it the better place to start the compiler from.
    """
    machine_code.is_ready(may_compile="PIL.Image" in sys.modules)
    for name in _PATHS:
        if name in sys.modules:
            _prepare(name)


def _prepare(name: str, module: ModuleType | None = None) -> None:
    """Imports the path for the module called `name`, and installs it if given that module."""
    # This runs inside the user's import, which must succeed whatever the library's version.
    with switch.off_on_error(name):
        path = importlib.import_module(f"rpcloader.fast.{_PATHS[name]}")
        if module:
            path.install(module)
