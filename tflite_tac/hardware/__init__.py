"""What each device accepts, and what it costs."""
