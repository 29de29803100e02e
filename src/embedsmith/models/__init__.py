"""Model specs, tokenizing, packed execution, saving and loading."""
