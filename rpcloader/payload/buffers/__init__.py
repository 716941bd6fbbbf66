"""The bytes of tensors and arrays, which travel beside a pickle.

`tensors` takes them apart and puts them together, and `plain_batch` does so for the usual batch
without a pickler. `palette` compresses buffers, `small_buffers` joins them, and `allocators` has
the memory in which they arrive. A worker packs them. In the trainer, the threads of `trainer.io`
receive and decode them, and the caller's thread unpacks them.
"""
