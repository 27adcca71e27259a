"""The rules that both GPU delegates have."""
