"""What both halves of a RemoteModule use to describe a call."""
