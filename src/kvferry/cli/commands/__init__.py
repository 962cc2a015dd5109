"""One module a subcommand. Each defines `command`, and imports anything heavy only inside it."""
