"""The steps that are the same on every device. Importing a module registers its own."""
