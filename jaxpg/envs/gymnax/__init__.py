"""gymnax's environments: built in, wrapped, or a user's subclass."""
