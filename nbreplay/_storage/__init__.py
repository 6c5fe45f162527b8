"""Where the bytes live. A storage allocates named arrays, and knows nothing of their meaning."""
