"""Fit a profile's rates to timings of whole models."""
