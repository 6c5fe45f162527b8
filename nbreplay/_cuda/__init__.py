"""The `Cuda` storage. Only `storage.py` may be imported before a buffer is opened on a GPU."""
