"""Programs to read and run: `python -m nbreplay.examples.cartpole`, and the modules beside it."""
