"""Rules that replace ops by others that a device takes, and the driver that applies them."""
