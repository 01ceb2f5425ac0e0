"""Reading users' data, and turning it into the numbers that a network takes."""
