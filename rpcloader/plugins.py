"""Has a framework's integration installed once the user's process has imported that framework.

The integrations are named in text, so that the loader depends on none of them.
"""

import functools

import wrapt

# A framework's module, and the function that is then called with it.
_PLUGINS = {
    "accelerate": "rpcloader.integrations.accelerate:install",
    "timm.data": "rpcloader.integrations.timm:install",
    "lightning.pytorch": "rpcloader.integrations.lightning:install",
    "pytorch_lightning": "rpcloader.integrations.lightning:install",
}


@functools.cache
def hook_frameworks() -> None:
    """Called for each new loader or handle, so a process that has none is left untouched."""
    for module, install in _PLUGINS.items():
        wrapt.register_post_import_hook(install, module)
