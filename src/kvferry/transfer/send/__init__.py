"""What Python does for a sender: it welcomes receivers and opens their links."""
