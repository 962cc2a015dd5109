"""`kvferry bench`. Each row is a function from a Rig to Figures; `suite` lists them."""
