"""`kvferry bench`. Each row is a function from a ProcessPair to Figures; `suite` lists them and `table` prints them."""
