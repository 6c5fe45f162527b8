"""nbreplay beside other replay libraries, timed in turns in one process."""
