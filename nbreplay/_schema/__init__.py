"""What a step holds: nested fields, their flat list of leaves, and checks of what is given."""
