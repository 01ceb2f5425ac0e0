"""Every activation, cost and update rule, each written once for all backends."""
