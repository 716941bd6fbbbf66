"""What is pickled between a trainer and a node, and how it becomes bytes.

A Payload is a pickle (its head) plus the bytes of its tensors and arrays (its buffers), which stay
out of the pickle so that they are copied only once. Towards a node it holds a build step or a
request, and on the way back a result. Only the caller's thread and a node's child processes pack
and unpack payloads. The I/O thread and the supervisor just move them.

`steps` and `requests` are what is sent, `pickling` packs it, and `buffers` has the tensors' bytes.
`shared_memory` stands in for the memory that torch's workers would share with the trainer.
"""
