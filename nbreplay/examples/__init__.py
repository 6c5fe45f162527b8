"""Programs to read and run: `python -m nbreplay.examples.cartpole`, `.atari` or `.cliffwalk`."""
