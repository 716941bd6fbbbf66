"""Puts the fast paths into a worker's libraries, each as soon as it is imported."""

import importlib
import sys

import wrapt

from rpcloader.fast import machine_code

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
    for module, path in _PATHS.items():
        wrapt.register_post_import_hook(f"rpcloader.fast.{path}:install", module)


def prepare_for_workers() -> None:
    """Called before a fork, so that the kernels and paths are loaded once, not in each worker.

    A template outlives its workers, which makes it the better place to start the compiler from.
    """
    machine_code.is_ready(may_compile="PIL.Image" in sys.modules)
    for module, path in _PATHS.items():
        if module in sys.modules:
            importlib.import_module(f"rpcloader.fast.{path}")
