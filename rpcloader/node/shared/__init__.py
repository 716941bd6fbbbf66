"""What the supervisor and its child processes both use: their channel, and POSIX details."""
