"""Fit profile `litert` to published Pixel 3 latencies: python -m scripts.default_costs"""
