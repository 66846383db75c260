"""The network graph, its torch module and the decoding of its heads."""
