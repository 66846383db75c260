"""Detection metrics, results files and the HTML report."""
