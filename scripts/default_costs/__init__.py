"""Fit the built-in profiles to published latencies: python -m scripts.default_costs"""
