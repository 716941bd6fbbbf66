"""The training process's side. Each package imports only from those below it.

remote_loader    RemoteDataLoader: epochs, checkpoints, the device     caller's thread
remote_dataset   RemoteDataset: a handle on a dataset on the nodes     caller's thread
epochs           one pass over a dataset                               caller's thread
client           WorkerPool and Deployment, the only way to `io`       caller's thread
io               sockets                                               I/O thread
scheduling       decisions, with no socket, thread or clock            I/O thread
"""
