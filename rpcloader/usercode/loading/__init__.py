"""Builds a dataset from its steps, and answers requests for its batches.

A DatasetHost holds the dataset, and a Responder is one worker's use of it. They run in a node's
child processes, or with `workers="inline"` in the trainer. That both run this same code is what
makes their batches the same.
"""
