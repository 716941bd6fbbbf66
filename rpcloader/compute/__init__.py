"""RemoteModule: an nn.Module whose weights and work are in one dedicated worker on one node."""
