"""`kvferry bench --compare`: other libraries move the same fragments between the same pools."""
