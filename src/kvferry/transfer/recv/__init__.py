"""What Python does for a receiver: it meets senders, makes routes, and runs planners of other packages."""
