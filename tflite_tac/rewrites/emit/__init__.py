"""Runs of ops that several rules emit. Nothing here declares a rule."""
