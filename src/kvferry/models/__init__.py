"""What a model keeps in its cache, worked out from its config.json alone. To add a model family, edit families.py."""
