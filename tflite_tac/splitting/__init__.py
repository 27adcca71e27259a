"""Cut a planned model into files that each run on one device, and chain them again."""
