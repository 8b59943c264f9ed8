"""Everything a user can see, written once for every backend."""
