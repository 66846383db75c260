"""Creates frames, with one module for each type of data source."""
