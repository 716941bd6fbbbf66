"""How a trainer finds a node, proves the key, and what the two then say to each other.

A WorkerList names nodes by Address, or by a folder in which launchers announce themselves. The
Dialer turns an Address into a Connection: a ZeroMQ control socket that carries messages, and a TCP
socket for tensor bytes. The supervisor, the trainer's I/O thread and the commands all use this
package, so it imports no torch and unpickles nothing.
"""
