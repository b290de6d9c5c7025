"""A graph as a plan of kernel calls: their order, places, views and control flow."""
