"""The data node: a supervisor, and the processes that run the user's code."""
