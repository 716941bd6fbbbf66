"""The bytes of tensors and arrays, which travel beside a pickle.

`tensors` takes them apart and puts them together, `plain_batch` does so for the usual batch with no
pickler, `palette` compresses them, and `allocators` has the memory in which they arrive. A worker
packs them. In the trainer, `io`'s threads fill and decode them, and the caller's unpacks.
"""
