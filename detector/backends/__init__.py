"""One executor of the network graph for each device type."""
