"""Makes a node of any machine that ssh reaches, for SshPool and `rpcloader ssh`.

    trainer's machine                                 host
    HostSession -- ssh, lines on stdin and stdout --> host.sh, then the agent -> launcher
                -- rsync ---------------------------> rpcloader's source, uv, the data
                -- ssh -L, if the ports are closed -> the launcher's ports

`session` has the steps in order, `commands` builds the ssh and rsync command lines, and `packages`
lists what the trainer has installed. `on_host` runs on the other side.
"""
