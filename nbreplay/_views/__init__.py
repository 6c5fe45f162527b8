"""What an item is, and how a batch is built from rows. A view knows nothing of selectors."""
