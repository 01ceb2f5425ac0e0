"""`Model`: a network with its preprocessing, its labels and defaults that suit the data."""
