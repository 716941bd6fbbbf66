"""What the trainer and the nodes share. Imports neither side."""
