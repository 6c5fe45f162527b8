"""The Cuda storage beside eager torch."""
