"""`python -m gpunn`."""

from gpunn.cli import main

main()
