"""`rpcloader run`: calls `install()` in every Python process that a command starts.

`command` puts its options and the folder `site` in the environment, and then becomes the command.
Each Python imports that folder's `sitecustomize` as it starts, and so runs `startup`, which waits
for the process to import torch.
"""
