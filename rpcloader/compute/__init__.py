"""RemoteModule. `resident` and `stepping` run on the node, `nests` on both sides, the rest here."""
