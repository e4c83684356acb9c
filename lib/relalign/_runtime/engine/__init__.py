"""Many runs: their keys, their store and the workers that train them."""
