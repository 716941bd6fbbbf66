"""The training side: pool, scheduler, dataset handles and the loader."""
