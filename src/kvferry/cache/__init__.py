"""What a rank holds: strided views with named axes, and where the rank stands in its instance."""
