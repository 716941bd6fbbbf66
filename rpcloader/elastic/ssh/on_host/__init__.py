"""What runs on an ssh host. It needs only the standard library, since it installs all else.

`host.sh` finds a Python, and runs `agent` with it. That makes an `environment`, and starts the
launcher in a `view` of the file system that has the copied data at the trainer's paths.

Everything that they write is in one folder, `rpcloader/ssh` in the host's cache folder:

    code/HASH/           one version of rpcloader's source, and uv
    uv/                  uv's downloads, and any Python that it has fetched
    environments/HASH/   one set of packages
    data/HASH/N/         a copy of one synced path. Each running launcher has its own N.
    runs/HOST.NAME/      a launcher's log, and a record that is locked for as long as it runs
"""
