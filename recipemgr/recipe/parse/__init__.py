"""The first half of loading: from a recipe's text to plain values."""
