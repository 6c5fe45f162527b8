"""Drop-ins for other libraries' replay code: `dreamer`, `sumtree` and `dqn`."""
