"""Installs a framework's integration once the user's process has imported that framework.

The integrations are named in strings, so that the loader imports none of them.
"""

import functools

import wrapt

_BATCHGENERATORS = "rpcloader.integrations.batchgenerators:install"
# A framework's module, and the function that is then called with it.
_PLUGINS = {
    "accelerate": "rpcloader.integrations.accelerate:install",
    "timm.data": "rpcloader.integrations.timm:install",
    "lightning.pytorch": "rpcloader.integrations.lightning:install",
    "pytorch_lightning": "rpcloader.integrations.lightning:install",
    "lightning.fabric": "rpcloader.integrations.fabric:install",
    "lightning_fabric": "rpcloader.integrations.fabric:install",
    "torchdata.stateful_dataloader": "rpcloader.integrations.torchdata:install",
    "batchgenerators.dataloading.multi_threaded_augmenter": _BATCHGENERATORS,
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": _BATCHGENERATORS,
}


@functools.cache
def hook_frameworks() -> None:
    """Only a loader, a handle or an installation calls this, so other processes stay untouched."""
    for module, install in _PLUGINS.items():
        wrapt.register_post_import_hook(install, module)
